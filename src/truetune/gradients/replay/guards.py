"""Tells whether the Python code of a recorded pass would do the same again.

A replay runs none of that code. So before each, the guard lists everything that the code can reach:
the model, `losses_of` with its closure, the globals that it names, and torch's switches. The list
holds numbers and layouts, and none of the user's objects, so it keeps no model alive.
"""

import dis
import enum
import functools
import inspect
import sys
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from weakref import ReferenceType

import numpy as np
import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.batch import LossesOf
from truetune.backend.parameters import gathered_weights
from truetune.backend.views import has_strides
from truetune.gradients.replay.recorder import Executed
from truetune.gradients.state.snapshot import TORCHS_TABLES
from truetune.gradients.tracing.taint_store import holds_data

# Their code is taken to depend on its arguments and on torch's switches, and on nothing else.
_LIBRARIES = frozenset(
    {"torch", "transformers", "peft", "bitsandbytes", "truetune"}
    | {"builtins", "math", "operator", "_operator", "abc", "typing", "itertools", "functools"}
    | {"collections", "contextlib", "dataclasses", "enum", "copy"}
)
_STANDARD = sys.stdlib_module_names | {"numpy"}
_ENGINE = ("truetune.gradients.", "truetune.backend.")
_IMPURE_BUILTINS = frozenset(
    ["print", "open", "input", "eval", "exec", "globals", "breakpoint", "__import__"]
)
_NAMES_ANY_ATTRIBUTE = frozenset(["getattr", "vars", "__dict__", "asdict", "astuple", "attrgetter"])
_SCALARS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device})
_OTHER_SCALARS = (int, float, complex, str, range, slice, enum.Enum, np.generic, np.ufunc, np.dtype)
_SEQUENCES = (list, tuple, set, frozenset, deque)
_CONTAINERS = frozenset({*_SEQUENCES, dict, OrderedDict, defaultdict})
_MOST_VALUES = 1 << 20


class Unguardable(Exception):
    """The code can reach something whose state cannot be listed. The message names it."""


@dataclass(frozen=True)
class State:
    values: list[Any]
    storages: set[int]  # the ids of those of all tensors that were reached


class Guard:
    """It learns from each recorded pass which code runs, and which names that code uses."""

    def __init__(self) -> None:
        self._code: dict[int, CodeType] = {}
        self._names: set[str] = set()
        self._users_names: set[str] = set()
        self._namespaces: set[object] = set()
        # A library's functions are compared by identity. What users' code names is listed whole.
        self._functions: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
        self._globals: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}

    def learn(self, executed: Executed, model: nn.Module, losses_of: LossesOf) -> bool:
        """Returns whether there was anything new, so that earlier states are incomplete."""
        new = [
            (code, scope)
            for key, (code, scope) in executed.items()
            if key not in self._code and _matters(scope.get("__name__", ""))
        ]
        for code, scope in new:
            self._add_code(code, scope)
            self._code[id(code)] = code
        if new:
            self._namespaces.clear()
        count = len(self._namespaces)
        while found := self._namespaces_in(self.state(model, losses_of).values) - self._namespaces:
            self._namespaces |= found
            for each in found:
                self._add_namespace(each)
        return bool(new) or len(self._namespaces) > count

    def state(self, model: nn.Module, losses_of: LossesOf) -> State:
        values = [scope.get(name) for scope, name in self._functions.values()]
        values += [len(vars(each)) for each in self._namespaces if not _is_known_module(each)]
        values += torch_private.switches()
        named = [scope.get(name) for scope, name in self._globals.values()]
        roots = [model, losses_of, *gathered_weights(model), *named]
        return _Walk(values, None if self._follows_all else self._names).over(roots)

    @property
    def _follows_all(self) -> bool:
        return not self._users_names.isdisjoint(_NAMES_ANY_ATTRIBUTE)

    def _add_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        names = {*code.co_names, code.co_name, *(c for c in code.co_consts if type(c) is str)}
        self._names |= names
        if _is_library(scope.get("__name__", "")):
            self._add_functions(scope, code.co_names)
            return
        self._users_names |= names
        for instruction in dis.get_instructions(code):
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME" and not _is_library(name):
                raise Unguardable(f"the module {name}")
            if instruction.opname.endswith("_GLOBAL"):
                if name in _IMPURE_BUILTINS and name not in scope:
                    raise Unguardable(f"{name}()")
                self._globals[id(scope), name] = scope, name

    def _add_functions(self, scope: Mapping[str, Any], names: Iterable[str]) -> None:
        for name in names:
            if callable(value := scope.get(name)) or isinstance(value, property | ModuleType):
                self._functions[id(scope), name] = scope, name
                if _is_a_users_patch(value):
                    self._globals[id(scope), name] = scope, name

    def _namespaces_in(self, values: list[Any]) -> set[Any]:
        """Of what a library's own globals hold, only the modules of libraries are looked into."""
        of_libraries, reached = values[: len(self._functions)], values[len(self._functions) :]
        modules = {each for each in reached if isinstance(each, ModuleType)}
        classes = {base for each in reached if isinstance(each, type) for base in each.__mro__}
        named = (each for each in of_libraries if isinstance(each, ModuleType))
        return modules | classes | {each for each in named if _is_library(each.__name__)}

    def _add_namespace(self, owner: Any) -> None:
        scope = vars(owner)
        home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
        if _is_library(home) or (_is_standard(home) and owner is not np):
            self._add_functions(scope, scope.keys() & self._names)
            return
        names = self._names if isinstance(owner, type) else self._users_names
        follows_all = self._follows_all and owner is not np
        for name, value in scope.items():
            is_plain = not name.startswith(("__", "_abc_"))
            if (name in names and isinstance(value, FunctionType)) or (
                is_plain and (name in names or (follows_all and not callable(value)))
            ):
                self._globals[id(owner), name] = scope, name


class _Walk:
    def __init__(self, values: list[Any], names: set[str] | None) -> None:
        """Of an object that is no module, only scalars and the attributes in `names` are listed."""
        self._values, self._names = values, names
        self._storages: set[int] = set()

    def over(self, waiting: list[Any]) -> State:
        values, seen = self._values, dict[int, int]()
        for value in waiting:  # The list grows as it is read.
            kind = type(value)
            if kind in _SCALARS:
                values.append(value)
            elif kind in _CONTAINERS and not value:
                values.append(kind)
            elif seen.setdefault(id(value), place := len(values)) < place:
                values.append((seen[id(value)],))
            else:
                parts = self._parts_of(value)
                values += kind, len(parts)
                waiting += parts
                if len(waiting) > _MOST_VALUES:
                    raise Unguardable(f"more than {_MOST_VALUES:,} values")
        return State(values, self._storages)

    def _parts_of(self, value: Any) -> list[Any]:
        if isinstance(value, nn.Module):
            return self._parts_of_module(vars(value))
        if type(value) is dict:
            return [*value, *value.values()]
        if isinstance(value, Tensor):
            return self._parts_of_tensor(value)
        if isinstance(value, dict):
            return [*value, *value.values(), *getattr(value, "__dict__", {}).values()]
        if isinstance(value, _SEQUENCES):
            return list(value)
        if isinstance(value, FunctionType):
            _require_known(value.__module__ or "", value)
            self._values.append(value.__code__)
            own = [each for name, each in vars(value).items() if not name.startswith("__")]
            return [*_cells_of(value), value.__defaults__, value.__kwdefaults__, *own]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, ContextVar | ReferenceType):
            return [value.get(None) if isinstance(value, ContextVar) else value()]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, np.ndarray) and value.size <= _MOST_VALUES and value.dtype != object:
            return [value.tobytes(), value.shape, value.dtype]
        if isinstance(value, (*_OTHER_SCALARS, type, ModuleType, BuiltinFunctionType)):
            _require_pure(value)
            self._values.append(value)
            return []
        return self._attributes_of(value)

    def _parts_of_module(self, entries: dict[str, Any]) -> list[Any]:
        tables, own = [*map(entries.get, TORCHS_TABLES)], sorted(entries.keys() - TORCHS_TABLES)
        self._values += own, bytes(map(bool, tables))
        parts = [*map(entries.get, own)]
        for table in filter(None, tables):  # Most are empty, and the keys are names or numbers.
            if isinstance(table, dict):
                self._values.append([*table])
                parts += table.values()
            else:
                parts.append(table)
        return parts

    def _parts_of_tensor(self, tensor: Tensor) -> list[Any]:
        if not has_strides(tensor) or torch_private.has_own_dispatch(tensor):
            return []  # The recorder takes no operator on such a tensor.
        self._storages.add(storage := id(tensor.untyped_storage()))
        layout = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype
        # A recording adds to the `.grad` of the very weights that it holds.
        trained = tensor.requires_grad and id(tensor)
        self._values.append((storage, *layout, trained, holds_data(tensor)))
        return [torch_private.hooks_of(tensor), *vars(tensor).values()]

    def _attributes_of(self, value: Any) -> list[Any]:
        home = type(value).__module__
        if home.startswith("torch.distributed"):  # What FSDP2 does in a pass is an opaque call.
            return []
        is_compiled = callable(value) and not isinstance(type(value).__call__, FunctionType)
        slots = getattr(type(value), "__slots__", ())
        if is_compiled or slots or not hasattr(value, "__dict__"):
            if home.partition(".")[0] not in ("torch", "typing") and type(value) is not object:
                raise Unguardable(f"a {type(value).__qualname__}")
            self._values.append(id(value))
            return []
        if not isinstance(value, SimpleNamespace | Namespace):
            _require_known(home, type(value))
        wraps_a_container = any(base.__module__ == "collections" for base in type(value).__mro__)
        names, entries = None if wraps_a_container else self._names, vars(value).items()
        named = {n: v for n, v in entries if names is None or n in names or type(v) in _SCALARS}
        self._values += named
        return list(named.values())


def _cells_of(function: FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable is not bound yet.
            contents.append(cell.cell_contents)
    return contents


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in _STANDARD


def _is_known_module(value: object) -> bool:
    return isinstance(value, ModuleType) and (
        _is_library(value.__name__) or _is_standard(value.__name__)
    )


def _is_a_users_patch(value: Any) -> bool:
    if not isinstance(value, FunctionType) or not isinstance(
        inner := inspect.unwrap(value), FunctionType
    ):
        return isinstance(value, functools.partial)
    homes = (each.__globals__.get("__name__", "") for each in (value, inner))
    return any(_matters(home) and not _is_library(home) for home in homes)


def _matters(module: str) -> bool:
    """Of the engine, only the fused layers read the model. Python's own code is judged by name."""
    is_engine = module.startswith(_ENGINE) and ".fused." not in module
    return not (is_engine or _is_standard(module) or module.startswith("namedtuple_"))


def _require_known(module: str, value: Any) -> None:
    """The rest of Python's own code reads the clock, files or the environment, or has effects."""
    is_pure = _is_library(module) or (module.startswith("numpy") and "random" not in module)
    if _is_standard(module) and not is_pure:
        raise Unguardable(f"{module}.{getattr(value, '__qualname__', '')}".rstrip("."))


def _require_pure(value: Any) -> None:
    if isinstance(value, BuiltinFunctionType):
        # A method, such as that of a random generator, has no module.
        if not _is_library(value.__module__ or "") or (
            value.__module__ == "builtins" and value.__name__ in _IMPURE_BUILTINS
        ):
            raise Unguardable(f"{value.__qualname__}()")
    elif isinstance(value, type | ModuleType):
        _require_known(value.__module__ if isinstance(value, type) else value.__name__, value)
