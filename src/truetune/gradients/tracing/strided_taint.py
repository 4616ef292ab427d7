"""Tracks who owns a storage's bytes, and what any strided view of them sees."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from truetune.backend.views import View
from truetune.gradients.tracing.taint import NO_OWNER, Mixed, PerExample, Taint, one_axis_of, rows

_CUT = Mixed("reads a view that cuts across examples")
_SPREAD = Mixed("reads a view that spreads examples over two axes")
_BY_POSITION = Mixed("picks by position among rows that a mask selected")
_PARTLY = Mixed("writes one example over part of a tensor that holds others")
_MOST_BLOCKS = 1 << 20


class StorageTaint(NamedTuple):
    """Byte k of the storage belongs to `owners[k // block % len(owners)]`."""

    block: int
    packed_owners: bytes
    selected: bool = False


@lru_cache(maxsize=4096)
def taint_of_view(stored: StorageTaint, view: View) -> Taint:
    owners = np.frombuffer(stored.packed_owners, np.int32)
    if len(owners) == 1:
        return PerExample(None, stored.packed_owners)
    if 0 in view.shape:
        return _BY_POSITION if stored.selected else None
    # A view may cut between two of one example's rows, such as its attention heads.
    run = 1 if stored.selected else math.gcd(len(owners), *(np.flatnonzero(np.diff(owners)) + 1))
    owners = owners[::run]
    axes, blocks = _blocks_touched(view, stored.block * run, len(owners))
    if blocks is None:
        return _CUT
    if stored.selected:
        whole = len(axes) == 1 and blocks.size % len(owners) == 0
        if not (whole and (blocks == np.arange(blocks.size) * len(owners) // blocks.size).all()):
            return _BY_POSITION
        return rows(axes[0], owners[blocks], selected=True)
    if (found := one_axis_of(owners[blocks % len(owners)])) is None:
        return _SPREAD
    return rows(axes[found[0]] if axes else None, found[1])


def _blocks_touched(view: View, block: int, count: int) -> tuple[list[int], np.ndarray | None]:
    """Returns the axes that step from block to block, and the block at each of their positions."""
    start, reach = view.offset * view.item, view.item - 1
    steps = sorted((stride * view.item, axis) for axis, stride in enumerate(view.strides))
    axes: list[int] = []
    starts = np.asarray(start)
    for step, axis in steps:
        size = view.shape[axis]
        if size == 1 or step % (block * count) == 0:
            continue
        if not axes and start % block + reach + (size - 1) * step < block:
            reach += (size - 1) * step
        elif starts.size * size > 16 * _MOST_BLOCKS:
            return axes, None
        else:
            axes.append(axis)
            starts = np.add.outer(starts, np.arange(size) * step)
    blocks = starts // block
    return axes, blocks if (blocks == (starts + reach) // block).all() else None


@lru_cache(maxsize=4096)
def storage_taint_for(taint: PerExample, view: View) -> StorageTaint | Mixed:
    """Returns owners that show `taint` through `view`, for a storage with no other data."""
    if taint.axis is None:
        return StorageTaint(1, taint.packed_owners)
    stride = view.strides[taint.axis]
    if stride == 0:
        return _CUT
    owners = np.roll(taint.owners, view.offset // stride)
    stored = StorageTaint(stride * view.item, owners.tobytes(), taint.selected)
    return stored if taint_of_view(stored, view) == taint else _CUT


def after_partial_write(
    old: StorageTaint | None, taint: PerExample, part: Tensor
) -> StorageTaint | Mixed:
    """Returns the owners once data with `taint` is written to `part` of the storage."""
    view, total = View.of(part), part.untyped_storage().nbytes()
    if taint.selected or (old is not None and old.selected):
        return _BY_POSITION
    if taint.axis is not None or not part.is_contiguous():
        return storage_taint_for(taint, view) if old is None else _PARTLY
    start = view.offset * view.item
    block = math.gcd(start, part.nbytes, total, old.block if old else 0)
    if total // block > _MOST_BLOCKS:
        return _PARTLY
    owners = np.full(total // block, NO_OWNER, np.int32)
    if old is not None:
        cycle = np.frombuffer(old.packed_owners, np.int32)
        owners = cycle[np.arange(len(owners)) * block // old.block % len(cycle)]
    owners[start // block : (start + part.nbytes) // block] = taint.owners[0]
    return StorageTaint(block, owners.tobytes())


class UnwrittenRegion:
    """Tracks the elements of a storage that this pass has not written, and their `taint`."""

    __slots__ = ("_flags", "_item", "_left", "taint")

    def __init__(self, taint: Mixed, tensor: Tensor) -> None:
        self.taint, self._item = taint, tensor.element_size()
        self._left = -(-tensor.untyped_storage().nbytes() // self._item)
        self._flags: np.ndarray | None = None  # made late: most storages are written all at once

    def overlaps(self, tensor: Tensor) -> bool:
        flags = None if self._flags is None else self._flags_under(tensor)
        return flags is None or bool(flags.any())

    def without(self, written: Tensor) -> "UnwrittenRegion | None":
        if self._flags is None:
            self._flags = np.ones(self._left, bool)
        flags = self._flags_under(written)
        if flags is not None:
            self._left -= int(np.count_nonzero(flags))
            flags[...] = False
        # The count is too low after a view that shows an element twice, so it is only a hint.
        return self if self._left > 0 or self._flags.any() else None

    def _flags_under(self, tensor: Tensor) -> np.ndarray | None:
        assert self._flags is not None
        if tensor.is_nested or tensor.element_size() != self._item:
            return None
        view = View.of(tensor)
        try:
            return np.ndarray(view.shape, bool, self._flags, view.offset, view.strides)
        except (TypeError, ValueError):  # the storage has grown
            return None
