"""Reads records from Parquet and from Arrow, in which `datasets` keeps its data too."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from truetune.data.reading.records import (
    MAX_RECORD_CHARACTERS,
    ArrowCell,
    ImageFile,
    Record,
    Unusable,
    check_distinct,
    column_key,
    quoted,
    too_long,
)
from truetune.errors import InputError

_ROWS_AT_A_TIME = 256
_BINARY = Unusable("bytes that are not UTF-8 text", "Make it a string")
_UNNAMED = Unusable("a number that names no class", "Label it")  # -1, in many test splits


def file_records(path: Path, is_parquet: bool) -> Iterator[Record]:
    try:
        with pa.OSFile(str(path)) as file:
            start = file.read(6)
            file.seek(0)
            if is_parquet:
                parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                _check_sizes(parquet.metadata, path)
                schema = parquet.schema_arrow
                batches = parquet.iter_batches(_ROWS_AT_A_TIME, use_threads=False)
            elif start == b"ARROW1":  # else it is in the format for streams
                reader = pa.ipc.open_file(file)
                schema = reader.schema
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
                schema = batches.schema
            yield from batch_records(schema, batches, str(path))
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} cannot be read as {'Parquet' if is_parquet else 'Arrow'} "
            f"({quoted(str(error))}). Copy it again, or give it the suffix of its format."
        ) from None


def batch_records(schema: Any, batches: Iterable[Any], source: str) -> Iterator[Record]:
    check_distinct(schema.names, source)
    keys, classes, number = list(map(column_key, schema.names)), _classes(schema), 0
    names, metadata = schema.names, schema.metadata
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_AT_A_TIME):
            columns = batch.slice(start, _ROWS_AT_A_TIME).columns
            cells = map(_cells, columns, map(classes.get, keys))
            for index, row in enumerate(zip(*cells, strict=True)):
                number += 1
                fields, place = dict(zip(keys, row, strict=True)), f"{source}, row {number}"
                written = partial(_as_written, names, row, columns, index, metadata)
                yield Record(fields, place, classes, as_written=written)


def _as_written(
    names: list[str], row: tuple[Any, ...], columns: list[Any], index: int, metadata: Any
) -> dict[str, ArrowCell]:
    cells = zip(names, row, columns, strict=True)
    return {name: ArrowCell(value, column, index, metadata) for name, value, column in cells}


def _check_sizes(metadata: Any, path: Path) -> None:
    """Reads the sizes from the footer, before a small file can unpack to a huge record."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        if group.total_byte_size > 4 * MAX_RECORD_CHARACTERS * max(1, group.num_rows):
            raise too_long(str(path))


def _classes(schema: Any) -> dict[str, tuple[str, ...]]:
    """Returns the class names of each ClassLabel column, whose cells hold only their numbers."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    return {
        column_key(name): tuple(map(str, item["names"]))
        for name, feature in features.items()
        if isinstance(item := _item_of(feature), dict) and item.get("_type") == "ClassLabel"
    }


def _item_of(feature: Any) -> Any:
    """`datasets` describes a column of lists in either of two ways."""
    if isinstance(feature, list) and feature:
        return feature[0]
    return feature.get("feature", feature) if isinstance(feature, dict) else feature


def _cells(column: Any, names: tuple[str, ...] | None) -> list[Any]:
    if pa.types.is_float32(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # 0.1, not 0.10000000149
    values: list[Any] = column.to_pylist()
    if names and pa.types.is_integer(getattr(column.type, "value_type", column.type)):
        return [_named(value, names) for value in values]
    if pa.types.is_struct(column.type) and {each.name for each in column.type} == {"bytes", "path"}:
        return [value and _image(value["path"] or "", value["bytes"]) for value in values]
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return values
    return [_plain(value, column.type) for value in values]


def _named(value: Any, names: tuple[str, ...]) -> Any:
    if isinstance(value, list):
        return [_named(each, names) for each in value]
    return None if value is None else names[value] if 0 <= value < len(names) else _UNNAMED


def _image(path: str, content: bytes | None) -> ImageFile | str:
    """This is how `datasets` stores an image: in the table, or as the path of a file."""
    if content is None:
        return path
    name = path or hashlib.sha256(content).hexdigest()[:16]
    return ImageFile(name, Path(name), content)


def _plain(value: Any, kind: Any) -> Any:
    """Converts a value to what JSON would hold."""
    if value is None:
        return None
    if isinstance(kind, pa.JsonType):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if pa.types.is_struct(kind):  # it has the fields of all rows, with nulls for those not given
        given = (field for field in kind if value[field.name] is not None)
        return {field.name: _plain(value[field.name], field.type) for field in given}
    if pa.types.is_map(kind):
        return {name: _plain(member, kind.item_type) for name, member in value}
    if isinstance(value, list):
        return [_plain(each, getattr(kind, "value_type", pa.null())) for each in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return _BINARY
    return value if isinstance(value, str | int | float) else str(value)
