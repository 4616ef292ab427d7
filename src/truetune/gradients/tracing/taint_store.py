"""Taints are kept on storages, so views, permutes and saved tensors need no rule."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.backend.views import View, has_strides, storage_of
from truetune.gradients.tracing.strided_taint import (
    StorageTaint,
    UnwrittenRegion,
    after_partial_write,
    storage_taint_for,
    taint_of_view,
)
from truetune.gradients.tracing.taint import STALE, Mixed, PerExample, Taint, merge

_ATTRIBUTE = "_truetune_record"
_UNWRITTEN = Mixed("reads memory that no traced operator wrote, as an outside kernel leaves it")
_NOT_STRIDED = Mixed("makes a tensor that is not strided")

# A storage's owners, and the shape, strides, offset and dtype with which a tensor sees them.
Signature = tuple[StorageTaint | None, tuple[Any, ...]]


@dataclass(slots=True)
class _Entry:
    stamp: object
    content: StorageTaint | Mixed | None
    unwritten: UnwrittenRegion | None = None  # the part that `content` does not speak for
    frozen: bool = False

    @property
    def holds_data(self) -> bool:
        return self.content is not None or (
            self.unwritten is not None and self.unwritten.taint.stale
        )


def is_among(tensor: Tensor, storages: list[Any]) -> bool:
    return id(storage_of(tensor)) in map(id, storages)


def holds_data(tensor: Tensor) -> bool:
    """Tells whether this trace or an earlier one saw examples' data flow into `tensor`."""
    entry = getattr(storage_of(tensor), _ATTRIBUTE, None)
    return entry is not None and entry.holds_data


def taints_on(tensor: Tensor) -> object:
    """Returns what `put_taints_on` takes."""
    return getattr(storage_of(tensor), _ATTRIBUTE, None)


def put_taints_on(tensor: Tensor, taints: object) -> None:
    setattr(storage_of(tensor), _ATTRIBUTE, taints)


class TaintStore:
    """Holds one pass's taints. Those that another pass left read as stale."""

    def __init__(self) -> None:
        self._stamp = object()

    def read(self, tensor: Tensor) -> Taint:
        entry = getattr(storage_of(tensor), _ATTRIBUTE, None)
        if entry is None:
            return None
        if entry.stamp is not self._stamp:
            return STALE if entry.holds_data else None
        if entry.unwritten is not None and entry.unwritten.overlaps(tensor):
            return merge(_seen(entry.content, tensor), entry.unwritten.taint)
        return _seen(entry.content, tensor)

    def signature_of(self, tensor: Tensor, storages: list[Any]) -> Signature | None:
        """Returns all that `read` depends on, and adds the tensor's storage to `storages`.

        None for a tensor that is mixed, stale, selected, partly unwritten or not strided.
        """
        if tensor.layout is not torch.strided or tensor.is_nested:
            return None
        storages.append(storage := tensor.untyped_storage())
        entry, content = getattr(storage, _ATTRIBUTE, None), None
        if entry is not None and entry.stamp is self._stamp:
            content = entry.content
            if entry.unwritten is not None or type(content) is Mixed:
                return None
            if content is not None and content.selected:
                return None
        elif entry is not None and entry.holds_data:
            return None
        return content, (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def adopt(self, tensor: Tensor, signature: Signature, storages: list[Any]) -> bool:
        """Give a new tensor this signature, unless it lies otherwise or in one of `storages`."""
        content, geometry = signature
        lies_alike = self.signature_of(tensor, storages) == (None, geometry)
        if not lies_alike or storages.count(storages[-1]) > 1:
            return False
        if content is not None:
            setattr(storages[-1], _ATTRIBUTE, _Entry(self._stamp, content))
        return True

    def size_is_data(self, tensor: Tensor) -> bool:
        """Tells whether the shape itself may depend on the examples' values."""
        entry = self._entry(tensor)
        content = entry.content if entry else None
        return isinstance(content, Mixed) or (content is not None and content.selected)

    def read_size(self, tensor: Tensor) -> Taint:
        """Returns the taint of what takes its shape, but none of its values, from `tensor`."""
        entry = self._entry(tensor)
        return _seen(entry.content, tensor) if entry and self.size_is_data(tensor) else None

    def assign(self, tensor: Tensor, taint: Taint) -> None:
        """Taint a tensor that has its storage to itself."""
        content: StorageTaint | Mixed | None
        if not isinstance(taint, PerExample):
            content = taint
        elif has_strides(tensor):
            content = storage_taint_for(taint, View.of(tensor))
        else:
            content = _NOT_STRIDED
        setattr(storage_of(tensor), _ATTRIBUTE, _Entry(self._stamp, content))

    def assign_unwritten(self, tensor: Tensor, size: Taint = None) -> None:
        self.assign(tensor, size)
        if has_strides(tensor):
            getattr(storage_of(tensor), _ATTRIBUTE).unwritten = UnwrittenRegion(_UNWRITTEN, tensor)

    def overwrite(self, tensor: Tensor, taint: Taint, replaces: bool) -> None:
        """Taint a tensor written in place. `replaces`: none of its old values was used."""
        storage = storage_of(tensor)
        if not has_strides(tensor):
            self.assign(tensor, merge(taint, None if storage is tensor else self.read(tensor)))
            return
        if tensor.nbytes == storage.nbytes() and 0 not in tensor.stride():
            self.assign(tensor, taint)
            return
        entry = self._entry(tensor)
        if entry is None:
            leftover = UnwrittenRegion(STALE, tensor) if holds_data(tensor) else None
            entry = _Entry(self._stamp, None, leftover)
            setattr(storage, _ATTRIBUTE, entry)
        if replaces and entry.unwritten is not None:
            entry.unwritten = entry.unwritten.without(tensor)
        if not isinstance(taint, PerExample) or isinstance(entry.content, Mixed):
            old = entry.content if isinstance(entry.content, Mixed) else None
            worst = merge(old, taint)
            entry.content = worst if isinstance(worst, Mixed) else entry.content
        elif entry.content is None or not _already_shows(entry.content, tensor, taint):
            entry.content = after_partial_write(entry.content, taint, tensor)

    def freeze(self, tensor: Tensor) -> None:
        """Note that a deferred sum will read `tensor` later."""
        if self._entry(tensor) is None:
            self.assign(tensor, self.read(tensor))
        getattr(storage_of(tensor), _ATTRIBUTE).frozen = True

    def is_frozen(self, tensor: Tensor) -> bool:
        entry = self._entry(tensor)
        return entry is not None and entry.frozen

    def _entry(self, tensor: Tensor) -> _Entry | None:
        entry = getattr(storage_of(tensor), _ATTRIBUTE, None)
        return entry if entry is not None and entry.stamp is self._stamp else None


def _seen(content: StorageTaint | Mixed | None, tensor: Tensor) -> Taint:
    if not isinstance(content, StorageTaint):
        return content
    return _NOT_STRIDED if tensor.is_nested else taint_of_view(content, View.of(tensor))


def _already_shows(stored: StorageTaint, tensor: Tensor, taint: PerExample) -> bool:
    seen = taint_of_view(stored, View.of(tensor))
    return isinstance(seen, PerExample) and merge(seen, taint) == seen
