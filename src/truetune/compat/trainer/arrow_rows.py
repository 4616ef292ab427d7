"""Take out of a `datasets.Dataset`'s row what the other rows put there.

Arrow gives all rows one type. So each dict gets every key that any row has in that place, in the
order in which the rows brought them, and a whole number becomes a float if any row has a float.
"""

from collections.abc import Mapping
from typing import Any

from torch.utils.data import Subset

# Messages and JSON schemas are usually written in this order. Other keys follow alphabetically.
_USUAL_ORDER = (
    *("role", "content", "id", "type", "function", "name", "description"),
    *("parameters", "arguments", "properties", "items", "enum", "required"),
)


class _Fields(dict[str, Any]):
    """A script may still ask for an empty field by name, but does not find it among the keys."""

    empty: frozenset[str] = frozenset()

    def __missing__(self, key: str) -> None:
        if key not in self.empty:
            raise KeyError(key)


def features_of(dataset: Any) -> Any:
    """The types of a table's columns, or None if the data set is not a table."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset.features if hasattr(dataset, "column_names") else None


def own_fields(row: Any, features: Any, is_canonical: bool) -> Any:
    """The row without its empty fields, at any depth.

    With `is_canonical`, each nested dict also gets a fixed order, and ints for whole numbers.
    """
    if not isinstance(features, Mapping) or not isinstance(row, Mapping):
        return row
    cells = {
        name: _own(cell, features.get(name), is_canonical, is_nested=False)
        for name, cell in row.items()
    }
    return _filled(cells)


def plain(value: Any) -> Any:
    """For a chat template, to which a field that is not among the keys must be undefined."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list) else value


def _own(value: Any, feature: Any, is_canonical: bool, is_nested: bool) -> Any:
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        keys = sorted(value, key=_place) if is_canonical else list(value)
        return _filled(
            {key: _own(value[key], feature.get(key), is_canonical, True) for key in keys}
        )
    inner = getattr(feature, "feature", None)  # of a list
    holds_dicts = isinstance(inner, Mapping) or hasattr(inner, "feature")
    if isinstance(value, list) and inner is not None and (holds_dicts or is_nested):
        return [_own(each, inner, is_canonical, is_nested) for each in value]
    if is_canonical and is_nested and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _filled(fields: dict[str, Any]) -> _Fields:
    # A message that only calls a tool has no content, and templates expect to be told so.
    kept = ("content",) if "role" in fields else ()
    filled = _Fields({k: v for k, v in fields.items() if v is not None or k in kept})
    filled.empty = frozenset(fields.keys() - filled.keys())
    return filled


def _place(key: str) -> tuple[int, str]:
    return _USUAL_ORDER.index(key) if key in _USUAL_ORDER else len(_USUAL_ORDER), key
