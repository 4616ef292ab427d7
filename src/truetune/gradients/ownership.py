"""Marks are kept on storages, so views, permutes and saved tensors need no rule."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truetune.gradients.layouts import Layout, View, after_partial_write, layout_for, seen_through
from truetune.gradients.marks import STALE, Mark, Mixed, Rows, merge

_ATTRIBUTE = "_truetune_record"
_UNWRITTEN = Mixed("reads memory that no traced operator wrote, as an outside kernel leaves it")


@dataclass(slots=True)
class _Record:
    stamp: object
    content: Layout | Mixed | None
    unwritten_bytes: int = 0
    frozen: bool = False


def holder_of(tensor: Tensor) -> Any:
    """What all views of `tensor` share. Sparse and other opaque tensors have no storage."""
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


def holds_data(tensor: Tensor) -> bool:
    """Whether any trace, this one or an earlier one, saw examples' data flow into `tensor`."""
    record = getattr(holder_of(tensor), _ATTRIBUTE, None)
    return record is not None and record.content is not None


def forget(tensor: Tensor) -> None:
    setattr(holder_of(tensor), _ATTRIBUTE, None)


class Ownership:
    """One pass's marks. Those that another pass left read as stale."""

    def __init__(self) -> None:
        self._stamp = object()

    def read(self, tensor: Tensor) -> Mark:
        record = getattr(holder_of(tensor), _ATTRIBUTE, None)
        if record is None:
            return None
        if record.stamp is not self._stamp:
            return None if record.content is None else STALE
        if isinstance(record.content, Mixed):
            return record.content
        if record.unwritten_bytes > 0:
            return _UNWRITTEN
        if record.content is None:
            return None
        return seen_through(record.content, View.of(tensor))

    def size_is_data(self, tensor: Tensor) -> bool:
        """Whether the shape itself may depend on the examples' values."""
        record = self._record(tensor)
        content = record.content if record else None
        return isinstance(content, Mixed) or (content is not None and content.selected)

    def assign(self, tensor: Tensor, mark: Mark) -> None:
        """Mark a tensor that has its storage to itself."""
        content: Layout | Mixed | None
        if not isinstance(mark, Rows):
            content = mark
        elif tensor.layout is not torch.strided or tensor.is_nested:
            content = Mixed("makes a tensor that is not strided")
        else:
            content = layout_for(mark, View.of(tensor))
        setattr(holder_of(tensor), _ATTRIBUTE, _Record(self._stamp, content))

    def assign_unwritten(self, tensor: Tensor) -> None:
        setattr(holder_of(tensor), _ATTRIBUTE, _Record(self._stamp, None, tensor.nbytes))

    def overwrite(self, tensor: Tensor, mark: Mark, replaces: bool) -> None:
        """Mark a tensor written in place. `replaces`: none of its old values was used."""
        holder = holder_of(tensor)
        if holder is tensor or (tensor.nbytes == holder.nbytes() and 0 not in tensor.stride()):
            self.assign(tensor, mark)
            return
        record = self._record(tensor)
        if record is None:
            record = _Record(self._stamp, STALE if holds_data(tensor) else None)
            setattr(holder, _ATTRIBUTE, record)
        record.unwritten_bytes -= tensor.nbytes if replaces else 0
        if not isinstance(mark, Rows) or isinstance(record.content, Mixed):
            old = record.content if isinstance(record.content, Mixed) else None
            worst = merge(old, mark)
            record.content = worst if isinstance(worst, Mixed) else record.content
        elif record.content is None or not self._already_shows(record.content, tensor, mark):
            record.content = after_partial_write(record.content, mark, tensor)

    def freeze(self, tensor: Tensor) -> None:
        """Note that a deferred sum will read `tensor` later."""
        if self._record(tensor) is None:
            self.assign(tensor, self.read(tensor))
        getattr(holder_of(tensor), _ATTRIBUTE).frozen = True

    def is_frozen(self, tensor: Tensor) -> bool:
        record = self._record(tensor)
        return record is not None and record.frozen

    def _record(self, tensor: Tensor) -> _Record | None:
        record = getattr(holder_of(tensor), _ATTRIBUTE, None)
        return record if record is not None and record.stamp is self._stamp else None

    @staticmethod
    def _already_shows(layout: Layout, tensor: Tensor, mark: Rows) -> bool:
        seen = seen_through(layout, View.of(tensor))
        return isinstance(seen, Rows) and merge(seen, mark) == seen
