"""Whose data a tensor holds: nobody's (None), one example's in each slice, or several at once."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from truetune.gradients.causes import Cause

NOBODY = -1
Owners = NDArray[np.int32]


class Rows(NamedTuple):
    """Slice i along `axis` depends on no example but `owners[i]`.

    With no axis, one example owns the whole tensor. `selected` rows were picked by a mask of the
    data: each has one owner, but their number and positions depend on everybody.
    """

    axis: int | None
    packed_owners: bytes  # bytes, so that marks hash and compare quickly
    selected: bool = False

    @property
    def owners(self) -> Owners:
        return np.frombuffer(self.packed_owners, np.int32)

    @property
    def length(self) -> int:
        return len(self.packed_owners) // 4

    def along(self, axis: int) -> "Rows":
        return Rows(axis, self.packed_owners, self.selected)


class Mixed(NamedTuple):
    """May depend on several examples. `stale` data comes from an earlier batch."""

    problem: str
    cause: Cause | None = None
    stale: bool = False


Mark = Rows | Mixed | None

COMBINED = Mixed("combines different examples")
STALE = Mixed("reads a tensor kept from an earlier batch", stale=True)


def rows(axis: int | None, owners: ArrayLike, selected: bool = False) -> Rows | None:
    """The mark for these owners, in its one canonical form."""
    owners = np.asarray(owners, np.int32).ravel()
    if selected:
        return Rows(axis, owners.tobytes(), True)
    if (owners == NOBODY).all():
        return None
    if (owners == owners[0]).all():
        return Rows(None, owners[:1].tobytes())
    return Rows(axis, owners.tobytes())


def merge(first: Mark, second: Mark) -> Mark:
    """The mark of an element-wise combination of two tensors of one shape."""
    if first is None or first == second:
        return second
    if second is None:
        return first
    if isinstance(second, Mixed):
        return first if isinstance(first, Mixed) and not second.stale else second
    return first if isinstance(first, Mixed) else _merge_rows(first, second)


@lru_cache(maxsize=256)
def _merge_rows(first: Rows, second: Rows) -> Mark:
    if first.selected or second.selected:
        return COMBINED
    axis = second.axis if first.axis is None else first.axis
    if second.axis not in (axis, None):
        return COMBINED
    ours, theirs = first.owners, second.owners
    if ((ours != theirs) & (ours != NOBODY) & (theirs != NOBODY)).any():
        return COMBINED
    return rows(axis, np.maximum(ours, theirs))


def sole_owner(marks: list[Mark]) -> Rows | None:
    """The whole-tensor mark of the one example behind all of `marks`, if there is just one."""
    found: set[int] = set()
    for mark in marks:
        if not isinstance(mark, Rows) or mark.selected:
            return None
        found.update(np.unique(mark.owners).tolist())
    found.discard(NOBODY)
    return rows(None, list(found)) if len(found) == 1 else None
