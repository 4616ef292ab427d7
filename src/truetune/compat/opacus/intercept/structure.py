"""Takes a batch or a call's arguments apart, and puts other values in their places."""

import copy
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

from torch import Tensor, nn

Rebuild = Callable[[Iterator[Any]], Any]


def flatten(value: Any) -> tuple[list[Any], Rebuild]:
    """Unlike torch's pytrees, this opens slices, ranges, mappings and objects with tensors."""
    leaves: list[Any] = []
    return leaves, _flatten(value, leaves)


def tensors_of(value: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(value)[0] if isinstance(leaf, Tensor)]


def other_values(value: Any) -> list[Any]:
    return [leaf for leaf in flatten(value)[0] if not isinstance(leaf, Tensor | None)]


def with_tensors(value: Any, tensors: Iterable[Tensor]) -> Any:
    leaves, rebuild = flatten(value)
    remaining = iter(tensors)
    return rebuild(next(remaining) if isinstance(leaf, Tensor) else leaf for leaf in leaves)


def _flatten(value: Any, leaves: list[Any]) -> Rebuild:
    if isinstance(value, list | tuple | slice | range):
        kind: Any = type(value)
        items = (value.start, value.stop, value.step) if isinstance(value, slice | range) else value
        parts = [_flatten(item, leaves) for item in items]
        if kind in (slice, range) or hasattr(kind, "_fields"):
            return lambda new: kind(*[part(new) for part in parts])
        return lambda new: kind([part(new) for part in parts])
    if isinstance(value, MutableMapping) or _holds_tensors(value):
        fields = {key: _flatten(item, leaves) for key, item in _fields_of(value).items()}
        shell = {} if type(value) is dict else value

        def rebuild(new: Iterator[Any]) -> Any:
            result = copy.copy(shell)
            for key, field in fields.items():
                _fields_of(result)[key] = field(new)
            return result

        return rebuild
    leaves.append(value)
    return next


def _fields_of(value: Any) -> MutableMapping[Any, Any]:
    return value if isinstance(value, MutableMapping) else vars(value)


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Tensor | nn.Module):
        return False
    return any(isinstance(each, Tensor) for each in getattr(value, "__dict__", {}).values())
