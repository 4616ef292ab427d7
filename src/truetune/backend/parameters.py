"""Finds a model's trainable weights, also where FSDP2 has sharded them.

Autograd never sees the shards: it accumulates into whole weights that FSDP2 fills for each pass.
Gradients are taken there, before FSDP2 could add up those of different ranks' examples.
"""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from truetune.errors import InputError, TrainingError

_GATHERED = "_truetune_gathered"


@dataclass(frozen=True, eq=False)
class _Gathered:
    """A snapshot of the model would look inside a bare dict, at memory that FSDP2 has freed."""

    weights: dict[str, nn.Parameter]


class CollectiveDesyncError(TrainingError):
    """A pass failed half way through its collectives, so no rank can take another."""


class RefusedInPass(CollectiveDesyncError, InputError):
    """The pass failed because the model cannot be used as given."""


def declare_gathered(model: nn.Module, weights: dict[str, nn.Parameter]) -> None:
    """The caller keeps the ranks in step: each must take as many passes as the others."""
    vars(model)[_GATHERED] = _Gathered(weights)


def is_sharded(model: nn.Module) -> bool:
    return _GATHERED in vars(model)


@contextmanager
def ending_the_job_on_error(model: nn.Module) -> Iterator[None]:
    """If the model is sharded, an error in the pass becomes one that no caller recovers from."""
    try:
        yield
    except Exception as error:
        if not is_sharded(model):
            raise
        if isinstance(error, InputError):
            raise RefusedInPass(str(error)) from error
        raise CollectiveDesyncError(f"{type(error).__name__}: {error}") from error


def gathered_weights(model: nn.Module) -> list[nn.Parameter]:
    return list(vars(model)[_GATHERED].weights.values()) if is_sharded(model) else []


def unsharded_params(model: nn.Module) -> dict[str, nn.Parameter]:
    """Returns the trainable weights, as autograd meets them."""
    if not is_sharded(model):
        return trainable(model)
    weights = vars(model)[_GATHERED].weights
    return {name: weight for name, weight in weights.items() if weight.requires_grad}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def gradient_totals(model: nn.Module, only: Container[str] | None = None) -> dict[str, Tensor]:
    """Returns each trainable weight's `.grad`. A missing one becomes zeros, to be noised."""
    return grads_of({n: w for n, w in trainable(model).items() if only is None or n in only})


def grads_of(weights: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    totals = {}
    for name, weight in weights.items():
        total = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
        totals[name] = weight.grad = total
    return totals


def describe(name: str, module: nn.Module) -> str:
    return f"{name or 'the model'} ({type(module).__name__})"
