"""Writes rows with their predictions, in the format that the file's suffix names."""

import base64
import json
import math
import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from truetune.data.reading.records import (
    MAX_RECORD_CHARACTERS,
    ArrowCell,
    ImageFile,
    Record,
    Unusable,
    WrittenNumber,
    column_key,
    quoted,
)
from truetune.errors import InputError
from truetune.evaluation.predictions_file import inert, sheet_writer, unwritable
from truetune.storage import replacing
from truetune.tasks.base import Prediction

Row = tuple[Mapping[str, Any], Prediction | None]  # A broken record has no prediction.

_FLAG = "--output_file"
_PARQUET_TYPES = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({list}): pa.list_(pa.string()),
}


class Layout:
    """The columns of the source, in the order in which they are first seen, and those added."""

    def __init__(self, name: str, blank: Prediction) -> None:
        self._name, self._blank = name, blank
        self._prefix = "" if name == "prediction" else f"{name}_"
        self.kinds: dict[str, set[Any]] = {}  # of each column's cells
        self.metadata: Any = None  # of an Arrow schema, in which `datasets` names its classes
        self._added = {column_key(each) for each in (*self.nested(None), *self.flat(None))}

    def add_columns_of(self, record: Record) -> None:
        for name, cell in record.written().items():
            if name not in self.kinds:
                if column_key(name) in self._added:
                    raise InputError(
                        f"{record.place}: there is a column {quoted(name)} already, which would be "
                        "written over. Rename it, or choose a name such as "
                        f"--prediction_column {self._name}_2."
                    )
                self.kinds[name] = set()
            if isinstance(cell, ArrowCell):
                self.metadata = cell.metadata
            if cell is not None:
                self.kinds[name].add(_kind_of(cell))

    def nested(self, prediction: Prediction | None) -> dict[str, Any]:
        """The added fields of a JSON object."""
        names = {key: self._prefix + key for key in self._blank} | {"prediction": self._name}
        return {name: prediction and prediction[key] for key, name in names.items()}

    def flat(self, prediction: Prediction | None) -> dict[str, Any]:
        """The added cells of a table, which has a column for each class's probability."""
        cells = self.nested(prediction)
        if isinstance(classes := self._blank.get("probabilities"), dict):
            own = cells.pop(f"{self._prefix}probabilities") or {}
            cells |= {f"{self._prefix}probability_{name}": own.get(name) for name in classes}
        return cells

    def schema(self) -> Any:
        own = [(_whole(name), _parquet_type(kinds)) for name, kinds in self.kinds.items()]
        added = [(name, pa.infer_type([cell])) for name, cell in self.flat(self._blank).items()]
        return pa.schema(own + added, self.metadata)


def check_replaceable(path: Path, column: str) -> None:
    """A slip in the flags must not cost the user a file of records."""
    try:
        if not path.is_file() or not path.stat().st_size:
            return
        if path.suffix.lower() == ".parquet":
            has_column = column in pq.read_schema(path).names
        else:
            with path.open("rb") as file:
                has_column = _json(column).encode() in file.readline(8 * MAX_RECORD_CHARACTERS)
    except (OSError, pa.ArrowException):
        has_column = False
    if not has_column:
        raise InputError(
            f"{_FLAG} {path} exists, and is not an earlier file of predictions. Choose another "
            "path, or delete it."
        )


def write_rows(path: Path, layout: Layout, groups: Iterable[list[Row]], is_for_excel: bool) -> int:
    """The file appears whole or not at all. Returns how many cells were kept from being run."""
    suffix, rows = path.suffix.lower(), chain.from_iterable(groups)
    try:
        with replacing(Path(os.path.realpath(path))) as file:
            if suffix in (".csv", ".tsv"):
                return _write_sheet(file, layout, rows, is_for_excel, suffix == ".tsv")
            if suffix == ".parquet":
                _write_parquet(file, layout, groups)
            else:
                _write_json(file, layout, rows, as_array=suffix == ".json")
    except OSError as error:
        raise unwritable(path, error, _FLAG) from None
    return 0


def _write_sheet(
    file: BinaryIO, layout: Layout, rows: Iterable[Row], is_for_excel: bool, has_tabs: bool
) -> int:
    writer, escaped = sheet_writer(file, is_for_excel, "\t" if has_tabs else ","), 0

    def write(cells: list[Any]) -> None:
        nonlocal escaped
        safe = list(map(inert, cells))
        escaped += sum(a is not b for a, b in zip(safe, cells, strict=True))
        writer.writerow(safe)

    write([*layout.kinds, *layout.flat(None)])
    for cells, prediction in rows:
        values = (*map(cells.get, layout.kinds), *layout.flat(prediction).values())
        write(list(map(_in_a_sheet, values)))
    return escaped


def _write_json(file: BinaryIO, layout: Layout, rows: Iterable[Row], as_array: bool) -> None:
    before = "[" if as_array else ""
    for cells, prediction in rows:
        file.write(_whole(before + _json({**cells, **layout.nested(prediction)})).encode())
        before = ",\n" if as_array else "\n"
    file.write(b"]\n" if as_array else b"\n")


def _write_parquet(file: BinaryIO, layout: Layout, groups: Iterable[list[Row]]) -> None:
    schema = layout.schema()
    with pq.ParquetWriter(file, schema) as writer:
        for group in groups:
            added = [list(layout.flat(prediction).values()) for _, prediction in group]
            own = ([cells.get(name) for cells, _ in group] for name in layout.kinds)
            columns = map(_array, [*own, *zip(*added, strict=True)], schema.types)
            writer.write_table(pa.Table.from_arrays(list(columns), schema=schema))


def _kind_of(cell: Any) -> Any:
    if isinstance(cell, ArrowCell):
        return cell.column.type
    if isinstance(cell, WrittenNumber):
        return float
    if isinstance(cell, list):
        return list if all(type(each) is str for each in cell) else str
    return str if isinstance(cell, int) and abs(cell) >= 2**63 else type(cell)


def _parquet_type(kinds: set[Any]) -> Any:
    """A column whose cells have no one type becomes text."""
    if len(kinds) == 1 and isinstance(kind := next(iter(kinds)), pa.DataType):
        return kind
    return _PARQUET_TYPES.get(frozenset(kinds), pa.string())


def _array(cells: Iterable[Any], kind: Any) -> Any:
    cells = list(cells)
    stored = [each for each in cells if isinstance(each, ArrowCell)]
    if stored and all(each.column.type == kind for each in stored):
        parts = (each.column.slice(each.row, 1) if each else pa.nulls(1, kind) for each in cells)
        return pa.concat_arrays(list(parts))

    def converted(cell: Any) -> Any:
        if kind == pa.string():
            return _whole(cell if isinstance(cell, str) else _json(cell))
        if isinstance(cell, list):
            return [_whole(each) if isinstance(each, str) else each for each in cell]
        return float(cell) if kind == pa.float64() else cell

    return pa.array(
        [None if each is None else converted(each) for each in map(_plain, cells)], kind
    )


def _plain(cell: Any) -> Any:
    """What JSON can hold of a cell. Bytes that are no text are given in base 64."""
    if isinstance(cell, ArrowCell):
        is_unusable = isinstance(cell.value, Unusable)
        cell = cell.column[cell.row].as_py() if is_unusable else cell.value
    if isinstance(cell, Unusable | ImageFile):
        return cell.name if isinstance(cell, ImageFile) else cell.text
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _in_a_sheet(cell: Any) -> Any:
    if (cell := _plain(cell)) is None:
        return ""
    return _json(cell) if isinstance(cell, bool | list | dict) else cell


def _json(value: Any) -> str:
    """Unlike `json.dumps`, it gives a number the digits that the source gave it."""
    if isinstance(value := _plain(value), WrittenNumber):
        return value
    if isinstance(value, dict):
        members = (f"{_json(str(name))}: {_json(each)}" for name, each in value.items())
        return f"{{{', '.join(members)}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_json, value))}]"
    return json.dumps(value, ensure_ascii=False)


def _whole(text: str) -> str:
    """Escapes half a Unicode character, which JSON may hold and UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
