"""A taint says whose data a tensor holds: nobody's, one example's in each slice, or several's."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from truetune.gradients.fallback_reason import FallbackReason

NO_OWNER = -1
Owners = NDArray[np.int32]


class PerExample(NamedTuple):
    """Slice i along `axis` depends on no example but `owners[i]`.

    With no axis, one example owns the whole tensor. `selected` rows were picked by a mask of the
    data: each has one owner, but their number and positions depend on everybody.
    """

    axis: int | None
    packed_owners: bytes  # bytes, so that taints hash and compare quickly
    selected: bool = False

    @property
    def owners(self) -> Owners:
        return np.frombuffer(self.packed_owners, np.int32)

    @property
    def length(self) -> int:
        return len(self.packed_owners) // 4

    def along(self, axis: int) -> "PerExample":
        return PerExample(axis, self.packed_owners, self.selected)


class Mixed(NamedTuple):
    """The tensor may depend on several examples. `stale` data comes from an earlier batch."""

    problem: str
    reason: FallbackReason | None = None
    stale: bool = False


Taint = PerExample | Mixed | None

COMBINED = Mixed("combines different examples")
STALE = Mixed("reads a tensor kept from an earlier batch", stale=True)


def rows(axis: int | None, owners: ArrayLike, selected: bool = False) -> PerExample | None:
    """Returns the taint for these owners, in its one canonical form."""
    owners = np.asarray(owners, np.int32).ravel()
    if selected:
        return PerExample(axis, owners.tobytes(), True)
    if (owners == NO_OWNER).all():
        return None
    if (owners == owners[0]).all():
        return PerExample(None, owners[:1].tobytes())
    return PerExample(axis, owners.tobytes())


@lru_cache(maxsize=256)
def equal_runs(examples: int, each: int = 1) -> PerExample | None:
    """The examples own axis 0 in order, with `each` rows apiece."""
    return rows(0, np.arange(examples).repeat(each))


def one_axis_of(values: np.ndarray) -> tuple[int, np.ndarray] | None:
    """Returns the one axis along which `values` vary, and the values along it."""
    values = np.atleast_1d(values)
    varying = [k for k in range(values.ndim) if (values != values.take([0], k)).any()] or [0]
    if len(varying) > 1:
        return None
    return varying[0], np.moveaxis(values, varying[0], -1).reshape(-1, values.shape[varying[0]])[0]


def merge(first: Taint, second: Taint) -> Taint:
    """Returns the taint of an element-wise combination of two tensors of one shape."""
    if first is None or first == second:
        return second
    if second is None:
        return first
    if isinstance(second, Mixed):
        return first if isinstance(first, Mixed) and not second.stale else second
    return first if isinstance(first, Mixed) else _merge_rows(first, second)


@lru_cache(maxsize=256)
def _merge_rows(first: PerExample, second: PerExample) -> Taint:
    if first.selected or second.selected:
        return COMBINED
    axis = second.axis if first.axis is None else first.axis
    if second.axis not in (axis, None):
        return COMBINED
    ours, theirs = first.owners, second.owners
    if ((ours != theirs) & (ours != NO_OWNER) & (theirs != NO_OWNER)).any():
        return COMBINED
    return rows(axis, np.maximum(ours, theirs))


def sole_owner(taints: list[Taint]) -> PerExample | None:
    """Returns the whole-tensor taint of the one example behind all of `taints`, if any."""
    found: set[int] = set()
    for taint in taints:
        if not isinstance(taint, PerExample) or taint.selected:
            return None
        found.update(np.unique(taint.owners).tolist())
    found.discard(NO_OWNER)
    return rows(None, list(found)) if len(found) == 1 else None
