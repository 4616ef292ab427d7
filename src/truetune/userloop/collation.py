"""The user's collator, and where it puts the examples."""

import copy
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor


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
    return batch if batch is None else function(batch)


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


class Collator:
    def __init__(self, collate_fn: Callable[[list[Any]], Any], item: Any) -> None:
        """Which axis holds the examples is measured, on one record and two copies of it."""
        self._collate_fn = collate_fn
        one, two = leaves_of(self([item])), leaves_of(self([item, item]))
        axes = [_doubled_axis(*pair) for pair in zip(one, two, strict=False)]
        self._axes = [axis for axis in axes if axis is not None]
        self._knows_axes = len(self._axes) == len(one) == len(two) > 0

    def __call__(self, items: Sequence[Any]) -> Any:
        return self._collate_fn([copy.copy(item) for item in items])  # some pop their keys

    def axes_in(self, batch: Any, examples: int) -> list[int] | None:
        """The axis of examples in each tensor; None if the batch holds anything else."""
        leaves = leaves_of(batch)
        fits = self._knows_axes and len(leaves) == len(self._axes)
        fits = fits and all(
            isinstance(leaf, Tensor) and leaf.shape[axis : axis + 1] == (examples,)
            for leaf, axis in zip(leaves, self._axes, strict=True)
        )
        return self._axes if fits else None

    def rows(self, batch: Any, examples: Sequence[int]) -> Any:
        picked = [
            leaf.index_select(axis, torch.tensor(examples, device=leaf.device))
            for leaf, axis in zip(leaves_of(batch), self._axes, strict=True)
        ]
        return with_leaves(batch, picked)

    def steadied(self, items: Sequence[Any]) -> Callable[[Sequence[int]], Any]:
        """Collates any of `items`, with the same random choices each time, as in masked LM."""
        whole = self(items)
        if all(map(torch.equal, leaves_of(whole), leaves_of(self(items)))):
            return lambda examples: self([items[example] for example in examples])

        def cut_from_whole(examples: Sequence[int]) -> Any:
            shapes = [leaf.shape for leaf in leaves_of(self([items[e] for e in examples]))]
            pairs = zip(leaves_of(self.rows(whole, examples)), shapes, strict=True)
            return with_leaves(whole, [leaf[tuple(map(slice, shape))] for leaf, shape in pairs])

        return cut_from_whole


def _doubled_axis(one: Any, two: Any) -> int | None:
    if not (isinstance(one, Tensor) and isinstance(two, Tensor) and one.ndim == two.ndim):
        return None
    sizes = enumerate(zip(one.shape, two.shape, strict=True))
    return next((axis for axis, pair in sizes if pair == (1, 2)), None)
