"""Finds data that a traced pass wrote into the model, by its taints, and puts the model back."""

import operator
from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.views import View, has_strides, storage_of
from truetune.errors import PrivacyError
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.state.messages import buffer_leak_message, carried_state_message
from truetune.gradients.state.snapshot import (
    ABSENT,
    TORCHS_TABLES,
    ContainerState,
    Slot,
    overwrite,
    same_value,
)
from truetune.gradients.tracing.deferred import Deferred
from truetune.gradients.tracing.taint_store import forget, holds_data, put_taints_on, taints_on

# Most of what a module holds; `isinstance` is slow to say that something is no tensor.
_NO_TENSORS = frozenset({OrderedDict, dict, set, list, bool, int, float, str, type(None)})


class SuspectedStateLeak(PrivacyError):
    """The model changed after values had reached Python, where no taint follows them."""

    def __init__(self, slot: Slot, read: FallbackReason | None) -> None:
        super().__init__(buffer_leak_message(slot))
        self.reason = read or FallbackReason(
            "the model changes after values reached Python", recurs=False
        )


class ModelState:
    """Make it before a pass. It copies a value only when that is about to be overwritten.

    Plain attributes are always put back, as a cache's length must stay in step with its buffer.
    With `watch_attributes`, one that changes after a read is doubted like a buffer.
    """

    def __init__(self, model: nn.Module, watch_attributes: bool = False) -> None:
        self.met_stale_data = False
        self.model, self._watch_attributes = model, watch_attributes
        modules = list(model.named_modules())
        self.names = {id(module): owner for owner, module in modules}
        self._tables = [
            (owner, module, table, table.copy() if type(table) is dict else dict(table.items()))
            for owner, module in modules
            for table in (*torch_private.registries(module), vars(module))
        ]
        self._containers = [each for _, module in modules for each in _containers_of(module)]
        self._data: dict[int, tuple[Tensor, Tensor]] = {}
        self._by_storage: dict[int, list[int]] = {}
        for _, module, table, entries in self._tables:
            for value in entries.values():
                if type(value) in _NO_TENSORS or not isinstance(value, Tensor):
                    continue
                if hasattr(value, "device_mesh"):  # a shard: passes only ever see copies of it
                    continue
                if not (table is vars(module) and _is_data(value)):
                    self._data[id(value)] = value, value.data if has_strides(value) else value
                    self._by_storage.setdefault(id(storage_of(value)), []).append(id(value))
        self._saved: dict[int, Tensor] = {}
        self._saved_for_good: set[int] = set()  # these are put back by every `restore`
        self._writes: dict[int, int] = {}
        self._exposed: set[int] = set()
        self._read: FallbackReason | None = None
        self._before_read: dict[Slot, Any] | None = None

    def before_write(self, tensor: Tensor) -> None:
        storage = id(storage_of(tensor))
        if storage in self._by_storage:
            self._writes[storage] = self._writes.get(storage, 0) + 1
            for key in self._by_storage[storage]:
                if key not in self._saved:
                    self._saved[key] = self._data[key][1].detach().clone()

    def save_buffers(self) -> None:
        """Copy every buffer now, so that each `restore` also undoes writes that no tracer saw."""
        for key, (tensor, data) in self._data.items():
            if not isinstance(tensor, nn.Parameter):
                self._saved_for_good.add(key)
                if key not in self._saved:
                    self._saved[key] = data.detach().clone()

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """After a pass: the model is as it was before it in here, and as it is now afterwards."""
        self.save_buffers()
        self._saved_for_good.update(self._saved)
        later, before_read = ModelState(self.model), self._before_read
        written = [self._data[key][1] for key in self._saved]
        values = [(data, data.detach().clone(), taints_on(data)) for data in written]
        self.restore(kept_data_too=True)
        try:
            yield
        finally:
            self.restore(kept_data_too=True)
            later.restore(kept_data_too=True)
            for data, value, taints in values:
                _overwrite(data, value)
                put_taints_on(data, taints)
            self._before_read = before_read

    def expose(self, tensor: Tensor) -> None:
        """The tensor's memory is being handed to NumPy, which can write to it unseen."""
        self.before_write(tensor)
        self._exposed.update(self._by_storage.get(id(storage_of(tensor)), ()))

    def note_read(self, cause: FallbackReason | None = None) -> None:
        """Data has reached Python, where no taint follows it: any later change may hold it."""
        if self._before_read is None:
            self._read = cause
            self._before_read = {slot: self._version(value) for slot, value, _ in self._watched()}

    def refuse_if_learned(self) -> None:
        """Raise PrivacyError, with the model as it was, if data was written into it."""
        for owner, module, table, _ in self._tables:
            if not table or table is vars(module):
                continue
            for name, value in table.items():
                if isinstance(value, Tensor) and _is_data(value):
                    self.restore()
                    raise PrivacyError(buffer_leak_message(Slot(owner, module, name, False)))
        before, self._before_read = self._before_read, None
        if before is None:
            return
        for slot, value, start in self._watched():
            if self._differs(value, start) and self._was_written_since(before.get(slot), value):
                self.restore()
                raise SuspectedStateLeak(slot, self._read)

    def _differs(self, value: Any, start: Any) -> bool:
        """Tells whether a slot's value has changed, short of data that taints follow."""
        if isinstance(start, Tensor) and id(start) in self._data:
            data = self._data[id(start)][1]
            if value is start and id(start) not in self._saved and _same_memory(start, data):
                return False
            start = self._saved.get(id(start), data)
        return value is not start and not _contains_data(value) and not same_value(value, start)

    def _was_written_since(self, old: tuple[Any, ...] | None, value: Any) -> bool:
        new = self._version(value)
        return id(value) in self._exposed or not old or old[0] is not new[0] or old[1:] != new[1:]

    def kept_data(self) -> list[Slot]:
        """Returns the plain attributes that hold tensors of some batch."""
        return [
            Slot(owner, module, name, True)
            for owner, module, table, _ in self._tables
            if table is vars(module)
            for name, value in table.items()
            if _contains_data(value)
        ]

    def refuse_memory(self) -> PrivacyError:
        """Returns the error for a result that depends on a tensor kept from an earlier batch."""
        self.restore()
        return PrivacyError(carried_state_message(next(iter(self.kept_data()), None)))

    def restore(self, kept_data_too: bool = False) -> None:
        """Put the model back.

        A plain attribute that now holds tainted data stays unless `kept_data_too`: it is harmless
        until it is used, and then the next pass sees that.
        """
        for _, module, table, entries in self._tables:
            plain = table is vars(module)
            _refill(table, entries, keeps_data=plain and not kept_data_too)
            for value in entries.values():
                if id(value) in self._data and (kept_data_too or not (plain and _is_data(value))):
                    self._put_back(value)
        if kept_data_too:
            for container in self._containers:
                container.restore()
        self._before_read = None

    def _put_back(self, tensor: Tensor) -> None:
        data = self._data[id(tensor)][1]
        if not _same_memory(tensor, data):
            tensor.data = data
        if id(tensor) in self._saved:
            _overwrite(data, self._saved[id(tensor)])
            if id(tensor) not in self._saved_for_good:
                del self._saved[id(tensor)]
            forget(data)

    def _version(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, Tensor):
            return (value,)
        storage = storage_of(value)
        return storage, self._writes.get(id(storage), 0), has_strides(value) and View.of(value)

    def _watched(self) -> Iterator[tuple[Slot, Any, Any]]:
        """Yields each slot that is judged, with what it holds now and held at the start."""
        for owner, module, table, entries in self._tables:
            plain = table is vars(module)
            if plain and not self._watch_attributes:
                continue
            for name, value in table.items():
                if not isinstance(value, nn.Module):
                    yield Slot(owner, module, name, plain), value, entries.get(name, ABSENT)


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    # An expanded buffer cannot be written to, and so has not changed.
    if has_strides(tensor) and 0 in tensor.stride() and torch.equal(tensor, value):
        return
    overwrite(tensor, value)


def _refill(table: Any, entries: dict[str, Any], keeps_data: bool) -> None:
    if len(table) == len(entries) and all(map(operator.is_, table.values(), entries.values())):
        return
    changed = {name: value for name, value in table.items() if value is not entries.get(name)}
    kept = {name: value for name, value in changed.items() if keeps_data and _contains_data(value)}
    if isinstance(table, dict):  # a scripted module's tables can only be assigned to
        table.clear()
    for name, value in (entries | kept).items():
        table[name] = value


def _same_memory(tensor: Tensor, data: Tensor) -> bool:
    return tensor is data or (
        storage_of(tensor) is storage_of(data) and View.of(tensor) == View.of(data)
    )


def _is_data(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) or holds_data(torch_private.unwrapped(tensor))


def _contains_data(value: Any) -> bool:
    if type(value) in _NO_TENSORS and not value:  # Most of a module's tables are empty.
        return False
    return any(
        isinstance(leaf, Tensor) and _is_data(leaf) for leaf in torch_private.tree_leaves(value)
    )


def _containers_of(module: nn.Module) -> Iterator[ContainerState]:
    attributes = vars(module)
    for name in attributes.keys() - TORCHS_TABLES:
        if type(attributes[name]) in (list, deque, set, dict):
            yield ContainerState(attributes[name])
