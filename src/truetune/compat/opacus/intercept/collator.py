"""Runs the user's collator so that no record changes another's row or random draws."""

import copy
import secrets
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from truetune.compat.opacus.intercept.tape import tensors_of, with_tensors
from truetune.training.batching.record_rng import seed_generators, seeded_for_record


def secret_draws(is_secret: bool = True) -> AbstractContextManager[None]:
    """Draws in here follow no seed and no other draw, and the user's generators are put back.

    Under a known seed, one more record would shift the others' draws in a known way.
    """
    return seeded_for_record(secrets.randbits(256), 0) if is_secret else nullcontext()


def each_in_secret(work: Callable[[Any], Any], items: Iterable[Any], is_secret: bool) -> list[Any]:
    """As with `secret_draws` around each call, but the slow saving of generators is done once."""
    results: list[Any] = []
    with secret_draws(is_secret):
        for item in items:
            if is_secret and results:  # The last call may have set a seed of its own.
                seed_generators(secrets.randbits(256), 0)
            results.append(work(item))
    return results


class NotSeparable(Exception):
    """These records cannot be traced in one batch. The message says why."""


class Collator:
    def __init__(self, collate_fn: Callable[[list[Any]], Any], item: Any, is_secret: bool) -> None:
        """Which axis holds the examples is measured, on one record and two copies of it."""
        self._collate_fn, self._is_secret = collate_fn, is_secret
        self.device: torch.device | None = None  # It is set if a wrapper would move the batches.
        one, two = tensors_of(self([item])), tensors_of(self([item, item]))
        axes = [_doubled_axis(*pair) for pair in zip(one, two, strict=False)]
        self.axes = [axis for axis in axes if axis is not None]
        self._knows_axes = len(self.axes) == len(one) == len(two) > 0

    def __call__(self, items: Sequence[Any]) -> Any:
        with secret_draws(self._is_secret):
            return self._collated(items)

    def each_alone(self, items: Sequence[Any]) -> list[Any]:
        return each_in_secret(self._collated, ([item] for item in items), self._is_secret)

    def _collated(self, items: Sequence[Any]) -> Any:
        batch = self._collate_fn([copy.copy(item) for item in items])  # Some pop their keys.
        if self.device is None:
            return batch
        return with_tensors(batch, [tensor.to(self.device) for tensor in tensors_of(batch)])

    def stacked(self, alone: Sequence[list[Tensor]]) -> list[Tensor]:
        """Joins the tensors of records that need no padding."""
        return [torch.cat(rows, axis) for axis, *rows in zip(self.axes, *alone, strict=True)]

    def row(self, tensors: Sequence[Tensor], example: int) -> list[Tensor]:
        pairs = zip(tensors, self.axes, strict=True)
        return [tensor.narrow(axis, example, 1) for tensor, axis in pairs]

    def separated(self, batch: Any, alone: Sequence[list[Tensor]]) -> list[Tensor]:
        """Gives the tensors of `batch`, with each row replaced by what its record gives alone.

        The trace cannot see into the collator, so that supplies only the shapes and the padding.
        Raises NotSeparable.
        """
        tensors = tensors_of(batch)
        if not (self._fits(tensors, len(alone)) and all(self._fits(each, 1) for each in alone)):
            raise NotSeparable("a tensor of the batch has no axis of examples")
        for on_left in (False, True):
            filled = [
                _filled(tensor, axis, rows, on_left)
                for tensor, axis, *rows in zip(tensors, self.axes, *alone, strict=True)
            ]
            if all(tensor is not None for tensor in filled):
                return tensors_of(filled)
        raise NotSeparable("the collator does more than stack and pad the records, in their order")

    def _fits(self, tensors: list[Tensor], examples: int) -> bool:
        if not self._knows_axes or len(tensors) != len(self.axes):
            return False
        pairs = zip(tensors, self.axes, strict=True)
        return all(tensor.shape[axis : axis + 1] == (examples,) for tensor, axis in pairs)


def _filled(leaf: Tensor, axis: int, rows: list[Tensor], on_left: bool) -> Tensor | None:
    """Puts the rows in `leaf` amid one padding value, or gives None if they do not fit."""
    if any(row.dtype != leaf.dtype or row.ndim != leaf.ndim for row in rows):
        return None
    if len({row.shape for row in rows}) == 1 and rows[0].numel() * len(rows) == leaf.numel():
        return torch.cat(rows, axis)
    filled, is_padding = leaf.clone(), torch.ones_like(leaf, dtype=torch.bool)
    for number, row in enumerate(rows):
        spare = [whole - own for whole, own in zip(leaf.shape, row.shape, strict=True)]
        if min(spare) < 0:
            return None
        place = [
            slice(extra, None) if on_left else slice(own)
            for extra, own in zip(spare, row.shape, strict=True)
        ]
        place[axis] = slice(number, number + 1)
        filled[tuple(place)], is_padding[tuple(place)] = row, False
    values, counts = leaf[is_padding].unique(return_counts=True)
    if len(values) <= 1:
        return filled
    # Shifted labels spill one token into the padding. It is wiped, so it can carry no data.
    return filled.masked_fill(is_padding, values[counts.argmax()]) if filled.equal(leaf) else None


def _doubled_axis(one: Tensor, two: Tensor) -> int | None:
    if one.ndim != two.ndim:
        return None
    sizes = enumerate(zip(one.shape, two.shape, strict=True))
    return next((axis for axis, pair in sizes if pair == (1, 2)), None)
