"""Reads a script's data set by index, so that no row of a private run depends on the others.

Arrow gives all rows one type. So each dict gets every key that any row has in that place, in the
order in which the rows brought them, and a whole number becomes a float if any row has a float.
`_own_fields` takes that out again.
"""

import inspect
import os
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.utils.data import Subset

from truetune.backend.architectures import unwrapped
from truetune.data.reading.examples import UserIds
from truetune.errors import InputError

# Messages and JSON schemas are usually written in this order. Other keys follow alphabetically.
_USUAL_ORDER = (
    *("role", "content", "id", "type", "function", "name", "description"),
    *("parameters", "arguments", "properties", "items", "enum", "required"),
)


@dataclass(frozen=True)
class DatasetView:
    dataset: Any
    name: str  # Messages name the argument.
    kept: frozenset[str] | None = None  # None keeps every column.
    is_private: bool = False  # Then no row shows what the others hold.

    @classmethod
    def of(cls, dataset: Any, name: str) -> "DatasetView":
        if dataset is None:
            raise InputError(f"{name} is missing. Pass it to Trainer.")
        if cause := _near_miss(dataset):
            raise InputError(f"{name} {cause}")
        is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
        if is_stream or not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise InputError(
                f"{name} cannot be read by index, which planning and sampling steps needs. Load "
                "it without streaming, or store it with datasets.Dataset.from_generator."
            )
        if len(dataset) == 0:
            raise InputError(f"{name} is empty.")
        return cls(dataset, name)

    def __len__(self) -> int:
        return len(self.dataset)

    def __call__(self, records: Sequence[int]) -> list[Any]:
        rows = self._stored(records)
        if self.is_private:
            rows = [_own_fields(row, self._features, is_canonical=True) for row in rows]
        return [self._trimmed(row) for row in rows]

    def own(self, record: int) -> Any:
        """Gives one row, without the keys that a table gave it because other rows have them."""
        (row,) = self._stored([record])
        return self._trimmed(_own_fields(row, self._features, self.is_private))

    def _stored(self, records: Sequence[int]) -> list[Any]:
        if hasattr(self.dataset, "__getitems__"):
            return self.dataset.__getitems__(list(records))
        return [self.dataset[record] for record in records]

    @cached_property
    def _features(self) -> Any:
        """Gives the types of a table's columns, or None if the data set is not a table."""
        table = self.dataset
        while isinstance(table, Subset):
            table = table.dataset
        return table.features if hasattr(table, "column_names") else None

    def users(self, column: str) -> NDArray[np.uint64]:
        """Gives each record's user, as a number that follows from that user's name alone."""
        if column in getattr(self.dataset, "column_names", ()):  # A transform may leave it out.
            cells = self.dataset.select_columns(column).with_format(None)[column]
        else:
            cells = (self._cell(record, column) for record in range(len(self)))
        ids = UserIds()
        numbers = (ids(_scalar(cell), f"{self.name}[{k}]") for k, cell in enumerate(cells))
        return np.fromiter(numbers, np.uint64, len(self))

    def _cell(self, record: int, column: str) -> Any:
        (row,) = self._stored([record])
        if not isinstance(row, Mapping) or column not in row:
            has = f"has only {', '.join(row)}" if isinstance(row, Mapping) else "is not a dict"
            raise InputError(
                f'user_column is "{column}", but {self.name}[{record}] {has}. Keep that column '
                "in every record, also when you tokenise."
            )
        return row[column]

    @property
    def is_for_predict(self) -> bool:
        """Then each record needs a row of outputs, and none is given labels that it lacks."""
        return self.name == "test_dataset"

    @property
    def first(self) -> Any:
        return self.own(0)

    def for_model(self, model: nn.Module, label_names: Sequence[str]) -> "DatasetView":
        """Drops the columns that the model's `forward` does not name."""
        taken = inspect.signature(unwrapped(model).forward).parameters
        kept = replace(self, kept=frozenset({*taken, *label_names, "label", "label_ids"}))
        if isinstance(kept.first, Mapping) and not kept.first:
            raise InputError(
                f"No column of {self.name} ({', '.join(self.first)}) is an argument of the model. "
                "Tokenise it, or pass remove_unused_columns=False and a data_collator that does."
            )
        return kept

    def lengths(self) -> NDArray[np.int32]:
        """Measures the input ids and labels, where that needs none of the script's code."""
        lengths = np.zeros((len(self), 2), np.int32)
        for place, column in enumerate(("input_ids", "labels")):
            lengths[:, place] = self._lengths_in(column)
        return lengths

    def _lengths_in(self, column: str) -> Any:
        if isinstance(self.dataset, list):
            cells: Any = (
                row.get(column) if isinstance(row, Mapping) else None for row in self.dataset
            )
            return [len(cell) if np.ndim(cell) else 0 for cell in cells]
        is_stored = column in getattr(self.dataset, "column_names", ())
        if not is_stored or self.dataset.format["type"] == "custom":
            return 0
        if not np.ndim(self.dataset[0].get(column)):
            return 0
        import pyarrow.compute

        parts = self.dataset.with_format("arrow", [column]).iter(10_000)
        lengths = (pyarrow.compute.list_value_length(part[column]) for part in parts)
        return np.concatenate([each.fill_null(0) for each in lengths])

    def _trimmed(self, row: Any) -> Any:
        if self.kept is None or not isinstance(row, Mapping):
            return row
        return {name: value for name, value in row.items() if name in self.kept}


def _near_miss(dataset: Any) -> str | None:
    """Says what was given in place of a data set, and how to convert it."""
    if isinstance(dataset, str | os.PathLike):
        return (
            f'is the name "{dataset}", not its records. Load them with datasets.load_dataset, or '
            "give the name to `truetune train --data_path`."
        )
    if isinstance(dataset, torch.utils.data.DataLoader):
        return "is a DataLoader. Pass its dataset, and its collate_fn as data_collator."
    if type(dataset).__name__ == "DataFrame":
        return "is a DataFrame, which is indexed by column. Pass datasets.Dataset.from_pandas(...)."
    if not isinstance(dataset, Mapping):
        return None
    names = ", ".join(map(str, dataset))
    if all(map(_is_column, dataset.values())):
        return f"is a dict of columns: {names}. Pass datasets.Dataset.from_dict(...)."
    return f"holds several splits: {names}. Pass one."


def _is_column(values: Any) -> bool:
    if isinstance(values, list):
        return bool(values) and not isinstance(values[0], Mapping)
    return isinstance(values, torch.Tensor | np.ndarray)


def _scalar(cell: Any) -> Any:
    is_boxed = isinstance(cell, torch.Tensor | np.ndarray | np.generic) and cell.ndim == 0
    return cell.item() if is_boxed else cell


class _Fields(dict[str, Any]):
    """A script may still ask for an empty field by name, but does not find it among the keys."""

    empty: frozenset[str] = frozenset()

    def __missing__(self, key: str) -> None:
        if key not in self.empty:
            raise KeyError(key)


def _own_fields(row: Any, features: Any, is_canonical: bool) -> Any:
    """Drops the row's empty fields, at any depth.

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
    """Converts rows for a chat template, in which an empty field must be undefined."""
    if isinstance(value, Mapping):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, list) else value


def _own(value: Any, feature: Any, is_canonical: bool, is_nested: bool) -> Any:
    if isinstance(feature, Mapping) and isinstance(value, Mapping):
        keys = sorted(value, key=_place) if is_canonical else list(value)
        return _filled(
            {key: _own(value[key], feature.get(key), is_canonical, True) for key in keys}
        )
    inner = getattr(feature, "feature", None)  # A list's feature has one.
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
