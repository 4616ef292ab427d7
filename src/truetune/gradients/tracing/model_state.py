"""Finds data that a traced pass wrote into the model, by its taints, and puts the model back."""

from collections import OrderedDict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.parameters import CollectiveDesyncError
from truetune.backend.views import View, has_strides, storage_of
from truetune.errors import PrivacyError
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.state.messages import buffer_leak_message, carried_state_message
from truetune.gradients.state.snapshot import (
    ABSENT,
    TORCHS_TABLES,
    ContainerState,
    Slot,
    Table,
    TensorState,
    overwrite,
    same_value,
)
from truetune.gradients.tracing.deferred import Deferred
from truetune.gradients.tracing.taint_store import holds_data, put_taints_on, taints_on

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
    With `watch_attributes`, one that changes after a read is suspected like a buffer.
    """

    def __init__(self, model: nn.Module, watch_attributes: bool = False) -> None:
        self.met_stale_data = False
        self.model, self._watch_attributes = model, watch_attributes
        modules = list(model.named_modules())
        self.names = {id(module): owner for owner, module in modules}
        self._tables = [
            Table(owner, module, table)
            for owner, module in modules
            for table in (*torch_private.registries(module), vars(module))
        ]
        self._containers = [
            ContainerState(value)
            for _, module in modules
            for name, value in vars(module).items()
            if name not in TORCHS_TABLES and type(value) in (list, deque, set, dict)
        ]
        self._tensors: dict[int, TensorState] = {}
        self._by_storage: dict[int, list[TensorState]] = {}
        for table in self._tables:
            for value in table.entries.values():
                if type(value) in _NO_TENSORS or not isinstance(value, Tensor):
                    continue
                is_shard = hasattr(value, "device_mesh")  # Passes only ever see copies of one.
                if not (
                    is_shard or id(value) in self._tensors or (table.is_plain and _is_data(value))
                ):
                    state = self._tensors[id(value)] = TensorState(value)
                    self._by_storage.setdefault(id(storage_of(value)), []).append(state)
        self._saved_for_good: set[TensorState] = set()  # Every `restore` puts these back.
        self._writes: dict[int, int] = {}
        self._exposed: set[TensorState] = set()
        self._read: FallbackReason | None = None
        self._before_read: dict[Slot, Any] | None = None

    def before_write(self, tensor: Tensor) -> None:
        storage = id(storage_of(tensor))
        if storage in self._by_storage:
            self._writes[storage] = self._writes.get(storage, 0) + 1
            for state in self._by_storage[storage]:
                state.save()

    def save_buffers(self) -> None:
        """Copies every buffer now, so each `restore` also undoes writes that no tracer sees."""
        for state in self._tensors.values():
            if not isinstance(state.tensor, nn.Parameter):
                state.save()
                self._saved_for_good.add(state)

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """After a pass: the model is as it was before it in here, and as it is now afterwards."""
        self.save_buffers()
        saved = [state for state in self._tensors.values() if state.saved is not None]
        self._saved_for_good.update(saved)
        later, before_read = ModelState(self.model), self._before_read
        values = [(each.data, each.data.detach().clone(), taints_on(each.data)) for each in saved]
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

    @contextmanager
    def restored_on_error(self) -> Iterator[None]:
        try:
            yield
        except CollectiveDesyncError:
            raise
        except BaseException:
            self.restore(kept_data_too=True)
            raise

    def expose(self, tensor: Tensor) -> None:
        """The tensor's memory is being handed to NumPy, which can write to it unseen."""
        self.before_write(tensor)
        self._exposed.update(self._by_storage.get(id(storage_of(tensor)), ()))

    def note_read(self, reason: FallbackReason | None = None) -> None:
        """Data has reached Python, where no taint follows it: any later change may hold it."""
        if self._before_read is None:
            self._read = reason
            self._before_read = {slot: self._version(value) for slot, value, _ in self._watched()}

    def refuse_if_learned(self) -> None:
        """Raise PrivacyError, with the model as it was, if data was written into it."""
        for table in self._tables:
            if table.is_plain:
                continue
            for name, value in table.table.items():
                if isinstance(value, Tensor) and _is_data(value):
                    self.restore()
                    raise PrivacyError(buffer_leak_message(table.slot(name)))
        before, self._before_read = self._before_read, None
        if before is None:
            return
        for slot, value in self._changed():
            old, new = before.get(slot), self._version(value)
            is_exposed = self._tensors.get(id(value)) in self._exposed
            if is_exposed or not old or old[0] is not new[0] or old[1:] != new[1:]:
                self.restore()
                raise SuspectedStateLeak(slot, self._read)

    def changes(self) -> dict[Slot, Any]:
        """Returns each value that differs from the start, short of data that taints follow."""
        return {
            slot: value.detach().clone() if isinstance(value, Tensor) else value
            for slot, value in self._changed()
        }

    def _changed(self) -> Iterator[tuple[Slot, Any]]:
        for slot, value, old in self._watched():
            if (state := self._tensors.get(id(old))) is not None:
                if value is old and state.saved is None and not state.has_moved():
                    continue
                old = state.data if state.saved is None else state.saved
            if value is not old and not _contains_data(value) and not same_value(value, old):
                yield slot, value

    def kept_data(self) -> list[Slot]:
        """Returns the plain attributes that hold tensors of some batch."""
        return [
            table.slot(name)
            for table in self._tables
            if table.is_plain
            for name, value in table.table.items()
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
        for table in self._tables:
            keeps_data = table.is_plain and not kept_data_too
            for name in table.changed_names():
                if not (keeps_data and _contains_data(table.value(name))):
                    table.restore(name)
            for value in table.entries.values():
                if id(value) in self._tensors and not (keeps_data and _is_data(value)):
                    self._put_back(self._tensors[id(value)])
        if kept_data_too:
            for container in self._containers:
                container.restore()
        self._before_read = None

    def _put_back(self, state: TensorState) -> None:
        if state.has_moved():
            state.tensor.data = state.data
        if state.saved is not None:
            _overwrite(state.data, state.saved)
            put_taints_on(state.data, None)
            if state not in self._saved_for_good:
                state.saved = None

    def _version(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, Tensor):
            return (value,)
        storage = storage_of(value)
        return storage, self._writes.get(id(storage), 0), has_strides(value) and View.of(value)

    def _watched(self) -> Iterator[tuple[Slot, Any, Any]]:
        """Yields each slot that is judged, with what it holds now and held at the start."""
        for table in self._tables:
            if self._watch_attributes or not table.is_plain:
                for name, value in table.table.items():
                    if not isinstance(value, nn.Module):
                        yield table.slot(name), value, table.entries.get(name, ABSENT)


def _overwrite(tensor: Tensor, value: Tensor) -> None:
    # An expanded buffer cannot be written to, and so has not changed.
    if has_strides(tensor) and 0 in tensor.stride() and torch.equal(tensor, value):
        return
    overwrite(tensor, value)


def _is_data(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) or holds_data(torch_private.unwrapped(tensor))


def _contains_data(value: Any) -> bool:
    if type(value) in _NO_TENSORS and not value:  # Most of a module's tables are empty.
        return False
    return any(map(_is_data, torch_private.tensors_in(value)))
