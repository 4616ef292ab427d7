"""Defines a batch of examples, and the function that gives one loss for each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.backend import torch_private

Batch = Mapping[str, Tensor]
LossesOf = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class FixedShape:
    """Says how a batch is computed. Nothing in it may depend on the batch's values."""

    rows: int  # weightless rows fill the batch up to this many
    # Gives a batch of the same shapes without its data, to compare trace and reference on.
    dummy_like: Callable[[Any], Any] | None = None
    is_binding: bool = True  # False: the shape is there only so that it comes again


def copy_of(batch: Batch) -> Batch:
    """Each input gets its own storage and the usual strides, and the model may write to it."""
    return {n: t.detach().clone(memory_format=torch.contiguous_format) for n, t in batch.items()}


def size_of(batch: Batch) -> int:
    return len(next(iter(batch.values())))


def pick(batch: Batch, examples: Iterable[int]) -> dict[str, Tensor]:
    chosen = list(examples)
    return {name: tensor[chosen] for name, tensor in batch.items()}


def losses_and_metrics(result: Any, count: int) -> tuple[Tensor, Mapping[str, Tensor]]:
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
    losses, metrics = result if is_pair else (result, {})
    with torch_private.without_function_modes():
        if isinstance(losses, Tensor) and count == 1 and losses.ndim == 0:
            losses = losses[None]  # what squeeze() leaves of a batch of one
        if not isinstance(losses, Tensor) or losses.shape != (count,):
            is_tensor = isinstance(losses, Tensor)
            got = f"shape {tuple(losses.shape)}" if is_tensor else type(losses).__name__
            raise LossShapeError(
                f"losses_of must return one loss an example, shape ({count},), but gave {got}. "
                "Use reduction='none', then reduce over every axis but the first."
            )
        for name, values in metrics.items():
            if not isinstance(values, Tensor) or values.shape[:1] != (count,):
                raise LossShapeError(
                    f"The metric {name!r} must be a tensor with one row an example."
                )
    return losses, metrics


class LossShapeError(ValueError):
    """`losses_of` broke its contract. Falling back to the reference would hide that."""
