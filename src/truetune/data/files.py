"""Tells a file's format, by its content before its name, and streams its records."""

import os
import re
from collections.abc import Collection, Iterator
from itertools import chain
from pathlib import Path

from truetune.data.decoding import text_lines, text_pieces
from truetune.data.objects import json_records
from truetune.data.records import MAX_RECORD_CHARACTERS, Record, column_key, too_long
from truetune.data.tables import has_header, table_records
from truetune.data.workbooks import workbook_records
from truetune.errors import InputError

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "CSV"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "JSON"),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "Excel"),
    **dict.fromkeys((".txt", ".text", ".md"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "Parquet"),
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
}
_ARROW_STARTS = (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")
_STARTS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def format_by_name(path: Path) -> str | None:
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix)


def read_records(
    path: str | os.PathLike[str],
    expected: Collection[str] = (),
    sheet: str | None = None,
    sample_by: str | None = None,
) -> Iterator[Record]:
    """Every record of the file, in order, or one InputError: no record is silently lost.

    `expected` holds likely column names, which help to tell a header from a title above it.
    """
    records = _records(Path(path), {column_key(name) for name in expected}, sheet, sample_by)
    if (first := next(records, None)) is None:
        raise InputError(f"{path} has no records. Add some; in a table they go under a header.")
    return chain([first], records)


def _records(
    path: Path, expected: set[str], sheet: str | None, sample_by: str | None
) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    named, is_zip = format_by_name(path), start.startswith(b"PK\x03\x04")
    if sheet is not None and not is_zip:
        raise InputError(f"{path} is not an Excel workbook. Remove --sheet_name.")
    if sample_by and named not in ("text", None):
        raise InputError(f"{path} is not a plain text file. Remove --sample_by.")
    if sample_by:
        return _text_records(path, sample_by)
    if is_zip:
        return workbook_records(path, expected, sheet)
    if start.startswith(_ARROW_STARTS) or (named == "Parquet" and start.startswith(b"PAR1")):
        from truetune.data.arrow import file_records

        return file_records(path, start)
    opening = next((piece for piece in text_pieces(path) if piece.strip()), None)
    if opening is None:
        raise InputError(f"{path} is empty. Name a file that holds records.")
    if named == "JSON" or _STARTS_LIKE_JSON.match(opening):
        return json_records(text_pieces(path), str(path))
    if named == "text" and "text" in expected and not has_header(text_lines(path), expected):
        return _text_records(path, "line")
    return table_records(text_lines(path), str(path), expected)


def _text_records(path: Path, sample_by: str) -> Iterator[Record]:
    """A record for each line, for each paragraph between empty lines, or for the document."""
    held: list[str] = []
    place, size = "", 0
    for number, line in enumerate(text_lines(path, unfenced=False), 1):
        is_blank = line.isspace()
        if not held:
            place, size = f"{path}, line {number}", 0
        if not is_blank or (held and sample_by == "document"):
            held.append(line)
            if (size := size + len(line)) > MAX_RECORD_CHARACTERS + 1:
                raise too_long(place)
        if held and (sample_by == "line" or (sample_by == "paragraph" and is_blank)):
            yield Record({"text": "".join(held).rstrip("\n")}, place)
            held = []
    if held:
        yield Record({"text": "".join(held).rstrip("\n")}, place)
