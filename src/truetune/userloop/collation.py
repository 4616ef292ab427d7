"""The user's collator, and where it puts the examples."""

import copy
import secrets
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from truetune.training.record_rng import seeded_for_record


def secret_draws(is_secret: bool = True) -> AbstractContextManager[None]:
    """Draws in here follow no seed and no other draw, and the user's generators are put back.

    Under a known seed, one more record would shift the others' draws in a known way.
    """
    return seeded_for_record(secrets.randbits(256), 0) if is_secret else nullcontext()


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Unlike torch's pytrees, this also opens mappings of other types, such as BatchEncoding."""
    if isinstance(batch, MutableMapping):
        result = copy.copy(batch)
        for key, value in batch.items():
            result[key] = map_leaves(function, value)
        return result
    if isinstance(batch, list | tuple):
        parts = [map_leaves(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if _is_holder(batch):
        result = copy.copy(batch)
        vars(result).update(map_leaves(function, vars(batch)))
        return result
    return batch if batch is None else function(batch)


def _is_holder(value: Any) -> bool:
    """A batch class of the user's own, with tensors as attributes."""
    attributes = () if isinstance(value, Tensor) else getattr(value, "__dict__", {}).values()
    return any(isinstance(attribute, Tensor) for attribute in attributes)


def leaves_of(batch: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, batch)
    return found


def with_leaves(batch: Any, leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), batch)


def extent(item: Any) -> tuple[int, ...]:
    """The lengths in a record or a batch: two records with equal ones need no padding."""
    if isinstance(item, Mapping):
        item = tuple(item.values())
    if isinstance(item, list | tuple):
        nested = bool(item) and not all(isinstance(part, int | float) for part in item)
        return tuple(n for part in item for n in extent(part)) if nested else (len(item),)
    return (len(item),) if isinstance(item, str | bytes) else tuple(getattr(item, "shape", ()))


class NotSeparable(Exception):
    """These records cannot be traced in one batch. The message says why."""


class Collator:
    def __init__(self, collate_fn: Callable[[list[Any]], Any], item: Any, is_secret: bool) -> None:
        """Which axis holds the examples is measured, on one record and two copies of it."""
        self._collate_fn, self._is_secret = collate_fn, is_secret
        one, two = leaves_of(self([item])), leaves_of(self([item, item]))
        axes = [_doubled_axis(*pair) for pair in zip(one, two, strict=False)]
        self.axes = [axis for axis in axes if axis is not None]
        self._knows_axes = len(self.axes) == len(one) == len(two) > 0

    def __call__(self, items: Sequence[Any]) -> Any:
        with secret_draws(self._is_secret):
            return self._collate_fn([copy.copy(item) for item in items])  # some pop their keys

    def rows(self, batch: Any, examples: Sequence[int]) -> Any:
        picked = [
            leaf.index_select(axis, torch.tensor(examples, device=leaf.device))
            for leaf, axis in zip(leaves_of(batch), self.axes, strict=True)
        ]
        return with_leaves(batch, picked)

    def assembled(self, items: Sequence[Any], singles: Sequence[Any] | None = None) -> Any:
        """A batch in which each row is what its record gives alone, with padding around it.

        No mark sees into the collator, so it supplies only the shapes and the padding. `singles`
        are the records, each collated already. Raises NotSeparable.
        """
        batch = self(items)
        singles = singles or [self([item]) for item in items]
        leaves, alone = self._tensors(batch, len(items)), [self._tensors(s, 1) for s in singles]
        for on_left in (False, True):
            filled = [
                _filled(leaf, axis, rows, on_left)
                for leaf, axis, *rows in zip(leaves, self.axes, *alone, strict=True)
            ]
            if all(leaf is not None for leaf in filled):
                return with_leaves(batch, filled)
        raise NotSeparable("the collator does more than stack and pad the records, in their order")

    def _tensors(self, batch: Any, examples: int) -> list[Tensor]:
        leaves = leaves_of(batch)
        fits = self._knows_axes and len(leaves) == len(self.axes)
        if not fits or not all(
            isinstance(leaf, Tensor) and leaf.shape[axis : axis + 1] == (examples,)
            for leaf, axis in zip(leaves, self.axes, strict=True)
        ):
            raise NotSeparable("a batch holds more than tensors with an axis of examples")
        return leaves


def _filled(leaf: Tensor, axis: int, rows: list[Tensor], on_left: bool) -> Tensor | None:
    """`leaf` with each row replaced, and one padding value around them. None if they do not fit."""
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


def _doubled_axis(one: Any, two: Any) -> int | None:
    if not (isinstance(one, Tensor) and isinstance(two, Tensor) and one.ndim == two.ndim):
        return None
    sizes = enumerate(zip(one.shape, two.shape, strict=True))
    return next((axis for axis, pair in sizes if pair == (1, 2)), None)
