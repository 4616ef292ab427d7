"""Records a model's weights, buffers and attributes, to find changes and to undo them.

It compares values and follows no data. Buffers are copied at once. Weights and very large buffers
are copied only when a call is about to write to them.
"""

import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from truetune.backend import torch_private
from truetune.backend.parameters import describe, is_sharded
from truetune.backend.views import has_strides

ABSENT = object()

_MOST_ELEMENTS_COPIED = 1 << 20
_DEEPEST = 4  # containers within containers
_COMPARABLE = (int, float, complex, str, bytes, frozenset, np.generic, torch.dtype, torch.device)
# These hold a module's parameters, buffers, children and hooks.
TORCHS_TABLES = frozenset(vars(nn.Module())) - {"training"}
_WRITE_TO_SELF = frozenset(
    {"__setitem__", "numpy", "__array__", "__dlpack__"}
    | {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow")}
    | {f"__i{name}__" for name in ("and", "or", "xor", "lshift", "rshift")}
)


class Slot(NamedTuple):
    owner: str
    module: nn.Module
    name: str
    is_attribute: bool  # a plain one, which no state dict holds

    def __str__(self) -> str:
        return describe(self.owner, self.module)


Changes = dict[Slot, Any]


class TensorState:
    """Records where a tensor lies and, once `save` is called, its values."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.place, self._version = tensor, _place(tensor), _version(tensor)
        self.data = tensor if self.place is None else tensor.data
        self.saved: Tensor | None = None

    def save(self) -> None:
        if self.saved is None:
            self.saved = self.data.detach().clone()

    def has_moved(self) -> bool:
        return _place(self.tensor) != self.place

    def has_changed(self) -> bool:
        if self.has_moved():
            return True
        if self.saved is None:
            return _version(self.tensor) != self._version
        return not _same_leaf(self.data, self.saved)

    def restore(self) -> None:
        if self.has_moved():
            self.tensor.data = self.data
        if self.saved is not None and not _same_leaf(self.data, self.saved):
            overwrite(self.data, self.saved)


class ContainerState:
    """Records a list, deque, set or dict, which can change while its attribute does not."""

    def __init__(self, container: Any) -> None:
        self._container, self._is_dict = container, isinstance(container, dict)
        self._keys = list(container)
        self.values = list(container.values()) if self._is_dict else self._keys

    def has_changed(self) -> bool:
        now = self._container.values() if self._is_dict else self._container
        return len(now) != len(self.values) or not all(map(operator.is_, now, self.values))

    def restore(self) -> None:
        if not self.has_changed():
            return
        self._container.clear()
        if self._is_dict:
            for key, value in zip(self._keys, self.values, strict=True):
                self._container[key] = value
        elif isinstance(self._container, set):
            self._container.update(self.values)
        else:
            self._container.extend(self.values)


class _ArrayState:
    def __init__(self, array: Any) -> None:
        self._array, self._saved = array, array.copy()

    def has_changed(self) -> bool:
        return self._array.tobytes() != self._saved.tobytes()

    def restore(self) -> None:
        if self.has_changed():
            self._array[...] = self._saved


_Part = TensorState | ContainerState | _ArrayState


class Table:
    """Records one module's parameters, buffers, children or plain attributes."""

    def __init__(self, owner: str, module: nn.Module, table: Any) -> None:
        self.owner, self.module, self.table = owner, module, table
        self.is_plain = table is vars(module)
        self.entries = table.copy() if type(table) is dict else dict(table.items())
        self.parts: dict[str, list[_Part]] = {}  # what can change inside each entry

    def changed_names(self) -> list[str]:
        inside = [n for n, parts in self.parts.items() if any(p.has_changed() for p in parts)]
        now, old = self.table, self.entries
        if len(now) == len(old) and all(map(operator.is_, now.values(), old.values())):
            return inside
        now = dict(now.items())
        return [n for n in old | now if n in inside or now.get(n, ABSENT) is not old.get(n, ABSENT)]

    def value(self, name: str) -> Any:
        return dict(self.table.items()).get(name, ABSENT)  # A scripted module's has no `get`.

    def slot(self, name: str) -> Slot:
        return Slot(self.owner, self.module, name, self.is_plain)

    def restore(self, name: str) -> None:
        if name in self.entries:
            self.table[name] = self.entries[name]
        else:
            del self.table[name]
        for part in self.parts.get(name, ()):
            part.restore()


class Snapshot:
    """Run the model inside `watching()`, or writes to its weights cannot be undone."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._tables: list[Table] = []
        self._tensors: dict[int, TensorState] = {}
        self._by_storage: dict[int, list[TensorState]] = {}
        with torch_private.without_function_modes():
            for owner, module in model.named_modules():
                weights, *tables = *torch_private.registries(module), vars(module)
                if not is_sharded(model):  # A pass only ever sees copies of sharded weights.
                    tables.insert(0, weights)
                self._tables += [self._table_of(owner, module, table) for table in tables]

    def watching(self) -> TorchFunctionMode:
        return _CopyOnWrite(self._before_write)

    def changes(self) -> Changes:
        """Returns a copy of each weight, buffer and attribute that differs from the snapshot."""
        found = {}
        with torch_private.without_function_modes():
            for table in self._tables:
                for name in table.changed_names():
                    if not isinstance(value := table.value(name), nn.Module):
                        found[table.slot(name)] = _copy(value)
        return found

    def holds(self, slot: Slot) -> bool:
        return any(
            table.module is slot.module and slot.name in table.entries for table in self._tables
        )

    def restore(self, only: Collection[Slot] | None = None) -> None:
        with torch_private.without_function_modes():
            for table in self._tables:
                for name in table.changed_names():
                    if only is None or table.slot(name) in only:
                        table.restore(name)

    def later(self) -> "Snapshot":
        """Records the model as it is now, with copies of the weights that were written to."""
        later = Snapshot(self._model)
        with torch_private.without_function_modes():
            for state in self._tensors.values():
                if state.saved is not None:
                    later._before_write(state.tensor)
        return later

    def _before_write(self, tensor: Tensor) -> None:
        if (place := _place(torch_private.unwrapped(tensor))) is not None:
            for state in self._by_storage.get(id(place[0]), ()):
                state.save()

    def _table_of(self, owner: str, module: nn.Module, entries: Any) -> Table:
        table = Table(owner, module, entries)
        for name, value in table.entries.items():
            if table.is_plain and name in TORCHS_TABLES:
                continue
            if parts := list(self._parts_of(value, 0)):
                table.parts[name] = parts
        return table

    def _parts_of(self, value: Any, depth: int) -> Iterator[_Part]:
        if isinstance(value, Tensor):
            if not _is_reference_to_a_weight(value, depth) and not hasattr(value, "device_mesh"):
                yield self._state_of(value)
        elif isinstance(value, np.ndarray) and value.size <= _MOST_ELEMENTS_COPIED:
            yield _ArrayState(value)
        elif isinstance(value, (list, tuple, deque, set, dict)) and depth < _DEEPEST:
            if not isinstance(value, tuple):
                yield ContainerState(value)
            for each in value.values() if isinstance(value, dict) else value:
                if not isinstance(each, (str, int, float)):
                    yield from self._parts_of(each, depth + 1)

    def _state_of(self, tensor: Tensor) -> TensorState:
        if id(tensor) not in self._tensors:
            state = self._tensors[id(tensor)] = TensorState(tensor)
            if not isinstance(tensor, nn.Parameter) and tensor.numel() <= _MOST_ELEMENTS_COPIED:
                state.save()
            if state.place is not None:
                self._by_storage.setdefault(id(state.place[0]), []).append(state)
        return self._tensors[id(tensor)]


class _CopyOnWrite(TorchFunctionMode):
    """Announces each tensor that a call may write to, and changes no call."""

    def __init__(self, before_write: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._before_write = before_write

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.backward:
            with self:  # Hooks and recomputed layers run the model's code in there.
                return torch_private.redispatch(func, types, args, kwargs)
        if (written := _written_by(func, args, kwargs)) is not None:
            with torch_private.without_function_modes():
                for tensor in torch_private.tensors_in(written):
                    self._before_write(tensor)
        return func(*args, **kwargs)


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "").partition(".")[0]
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _WRITE_TO_SELF or kwargs.get("inplace"):
        return args[:1] or kwargs
    if func is F.batch_norm or func is F.instance_norm or kwargs.get("max_norm") is not None:
        return args, kwargs
    return kwargs.get("out")


def _is_reference_to_a_weight(value: Any, depth: int) -> bool:
    """Recurrent layers list their weights in an attribute. FSDP2 may have freed those."""
    return depth > 0 and isinstance(value, nn.Parameter)


def _place(tensor: Tensor) -> tuple[Any, ...] | None:
    if not has_strides(tensor):
        return None
    geometry = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
    return tensor.untyped_storage(), *geometry


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version_of(tensor)


def _copy(value: Any, depth: int = 0) -> Any:
    if _is_reference_to_a_weight(value, depth):
        return id(value)
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, dict) and depth < _DEEPEST:
        return {key: _copy(each, depth + 1) for key, each in value.items()}
    if isinstance(value, (list, tuple, deque)) and depth < _DEEPEST:
        return [_copy(each, depth + 1) for each in value]
    return value


def overwrite(tensor: Tensor, value: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(value)


def same_value(first: Any, second: Any) -> bool:
    """Compares exactly. Objects that cannot be compared are equal only to themselves."""
    (ours, our_form), (theirs, their_form) = map(torch_private.tree_flatten, (first, second))
    return our_form == their_form and all(map(_same_leaf, ours, theirs))


def _same_leaf(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        if len({(each.shape, each.dtype, each.device) for each in (first, second)}) > 1:
            return False
        first, second = first.to_dense(), second.to_dense()
        if first.is_meta or torch.equal(first, second):
            return True
        return bool(((first == second) | (first.isnan() & second.isnan())).all())
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    return first is second or (
        type(first) is type(second) and isinstance(first, _COMPARABLE) and bool(first == second)
    )
