"""Marks are kept on storages, so views, permutes and saved tensors need no rule."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.backend.views import View, has_strides, storage_of
from truetune.gradients.tracing.strided_taint import (
    StorageTaint,
    UnwrittenRegion,
    after_partial_write,
    layout_for,
    taint_of_view,
)
from truetune.gradients.tracing.taint import STALE, Mixed, PerExample, Taint, merge

_ATTRIBUTE = "_truetune_record"
_UNWRITTEN = Mixed("reads memory that no traced operator wrote, as an outside kernel leaves it")
_NOT_STRIDED = Mixed("makes a tensor that is not strided")

# A storage's owners, and the shape, strides, offset and dtype with which a tensor sees them.
Form = tuple[StorageTaint | None, tuple[Any, ...]]


@dataclass(slots=True)
class _Record:
    stamp: object
    content: StorageTaint | Mixed | None
    untouched: UnwrittenRegion | None = None  # the part that `content` does not speak for
    frozen: bool = False

    @property
    def holds_data(self) -> bool:
        return self.content is not None or (
            self.untouched is not None and self.untouched.mark.stale
        )


def is_among(tensor: Tensor, holders: list[Any]) -> bool:
    return id(storage_of(tensor)) in map(id, holders)


def holds_data(tensor: Tensor) -> bool:
    """Whether any trace, this one or an earlier one, saw examples' data flow into `tensor`."""
    record = getattr(storage_of(tensor), _ATTRIBUTE, None)
    return record is not None and record.holds_data


def marks_on(tensor: Tensor) -> object:
    """For `put_marks_on`."""
    return getattr(storage_of(tensor), _ATTRIBUTE, None)


def put_marks_on(tensor: Tensor, marks: object) -> None:
    setattr(storage_of(tensor), _ATTRIBUTE, marks)


def forget(tensor: Tensor) -> None:
    setattr(storage_of(tensor), _ATTRIBUTE, None)


class TaintStore:
    """One pass's marks. Those that another pass left read as stale."""

    def __init__(self) -> None:
        self._stamp = object()

    def read(self, tensor: Tensor) -> Taint:
        record = getattr(storage_of(tensor), _ATTRIBUTE, None)
        if record is None:
            return None
        if record.stamp is not self._stamp:
            return STALE if record.holds_data else None
        if record.untouched is not None and record.untouched.overlaps(tensor):
            return merge(_seen(record.content, tensor), record.untouched.mark)
        return _seen(record.content, tensor)

    def form_of(self, tensor: Tensor, storages: list[Any]) -> Form | None:
        """All that `read` depends on. Also adds the tensor's storage to `storages`.

        None for a tensor that is mixed, stale, selected, partly unwritten or not strided.
        """
        if tensor.layout is not torch.strided or tensor.is_nested:
            return None
        storages.append(storage := tensor.untyped_storage())
        record, content = getattr(storage, _ATTRIBUTE, None), None
        if record is not None and record.stamp is self._stamp:
            content = record.content
            if record.untouched is not None or type(content) is Mixed:
                return None
            if content is not None and content.selected:
                return None
        elif record is not None and record.holds_data:
            return None
        return content, (tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)

    def adopt(self, tensor: Tensor, form: Form, storages: list[Any]) -> bool:
        """Give a new tensor this form, unless it lies otherwise or in one of `storages`."""
        content, geometry = form
        if self.form_of(tensor, storages) != (None, geometry) or storages.count(storages[-1]) > 1:
            return False
        if content is not None:
            setattr(storages[-1], _ATTRIBUTE, _Record(self._stamp, content))
        return True

    def size_is_data(self, tensor: Tensor) -> bool:
        """Whether the shape itself may depend on the examples' values."""
        record = self._record(tensor)
        content = record.content if record else None
        return isinstance(content, Mixed) or (content is not None and content.selected)

    def read_size(self, tensor: Tensor) -> Taint:
        """The mark of anything that takes its shape, but none of its values, from `tensor`."""
        record = self._record(tensor)
        return _seen(record.content, tensor) if record and self.size_is_data(tensor) else None

    def assign(self, tensor: Tensor, mark: Taint) -> None:
        """Mark a tensor that has its storage to itself."""
        content: StorageTaint | Mixed | None
        if not isinstance(mark, PerExample):
            content = mark
        else:
            content = layout_for(mark, View.of(tensor)) if has_strides(tensor) else _NOT_STRIDED
        setattr(storage_of(tensor), _ATTRIBUTE, _Record(self._stamp, content))

    def assign_unwritten(self, tensor: Tensor, size: Taint = None) -> None:
        self.assign(tensor, size)
        if has_strides(tensor):
            getattr(storage_of(tensor), _ATTRIBUTE).untouched = UnwrittenRegion(_UNWRITTEN, tensor)

    def overwrite(self, tensor: Tensor, mark: Taint, replaces: bool) -> None:
        """Mark a tensor written in place. `replaces`: none of its old values was used."""
        holder = storage_of(tensor)
        if not has_strides(tensor):
            self.assign(tensor, merge(mark, None if holder is tensor else self.read(tensor)))
            return
        if tensor.nbytes == holder.nbytes() and 0 not in tensor.stride():
            self.assign(tensor, mark)
            return
        record = self._record(tensor)
        if record is None:
            leftover = UnwrittenRegion(STALE, tensor) if holds_data(tensor) else None
            record = _Record(self._stamp, None, leftover)
            setattr(holder, _ATTRIBUTE, record)
        if replaces and record.untouched is not None:
            record.untouched = record.untouched.without(tensor)
        if not isinstance(mark, PerExample) or isinstance(record.content, Mixed):
            old = record.content if isinstance(record.content, Mixed) else None
            worst = merge(old, mark)
            record.content = worst if isinstance(worst, Mixed) else record.content
        elif record.content is None or not _already_shows(record.content, tensor, mark):
            record.content = after_partial_write(record.content, mark, tensor)

    def freeze(self, tensor: Tensor) -> None:
        """Note that a deferred sum will read `tensor` later."""
        if self._record(tensor) is None:
            self.assign(tensor, self.read(tensor))
        getattr(storage_of(tensor), _ATTRIBUTE).frozen = True

    def is_frozen(self, tensor: Tensor) -> bool:
        record = self._record(tensor)
        return record is not None and record.frozen

    def _record(self, tensor: Tensor) -> _Record | None:
        record = getattr(storage_of(tensor), _ATTRIBUTE, None)
        return record if record is not None and record.stamp is self._stamp else None


def _seen(content: StorageTaint | Mixed | None, tensor: Tensor) -> Taint:
    if not isinstance(content, StorageTaint):
        return content
    return _NOT_STRIDED if tensor.is_nested else taint_of_view(content, View.of(tensor))


def _already_shows(layout: StorageTaint, tensor: Tensor, mark: PerExample) -> bool:
    seen = taint_of_view(layout, View.of(tensor))
    return isinstance(seen, PerExample) and merge(seen, mark) == seen
