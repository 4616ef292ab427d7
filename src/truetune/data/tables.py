"""Records from delimited text: finds the delimiter and the header, then reads strictly."""

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from truetune.data.records import (
    MAX_RECORD_CHARACTERS,
    Record,
    Unusable,
    check_distinct,
    column_key,
    too_long,
)
from truetune.errors import InputError

_DELIMITERS = ",;\t|"
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)  # Excel's first line
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_FIGURE = re.compile(r"-?[\d., ]+")
_ROWS_SAMPLED = 60
_CHARACTERS_SAMPLED = 1 << 18
_MAX_ROWS_ABOVE_HEADER = 20
_MAX_NAME_CHARACTERS = 200


@dataclass(frozen=True)
class Row:
    line: int
    cells: list[str]
    follows_gap: bool
    unusable: dict[int, Unusable] | None = None  # by the cell's position

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    def count_named(self, names: Collection[str]) -> int:
        keys = {column_key(cell) for cell in self.cells if len(cell) <= _MAX_NAME_CHARACTERS}
        return len(keys.intersection(names))


def table_records(lines: Iterator[str], source: str, expected: Collection[str]) -> Iterator[Record]:
    """One record for each row under the header. A row that does not fit the header is an error."""
    top, delimiters = _top(lines)
    delimiter, header = _find_header(top, source, delimiters, expected)
    later_names = [cell for cell in header.cells[1:] if cell]
    padded = bool(later_names) and all(name.startswith(" ") for name in later_names)
    rows = _rows(chain(top, lines), source, delimiter, first_line=header.line, padded=padded)
    return _records_under_header(rows, f"{source}, line", delimiter)


def sheet_records(rows: Iterator[Row], source: str, expected: Collection[str]) -> Iterator[Record]:
    """The same for a spreadsheet's rows, which end at their last filled cell."""
    top = list(islice(rows, _ROWS_SAMPLED))
    width = max((len(row.cells) for row in top), default=0)
    even = [Row(row.line, _filled_up(row.cells, width), row.follows_gap) for row in top]
    if not (candidates := list(_header_candidates(even, expected))):
        return iter(())
    _, header = max(candidates, key=lambda candidate: candidate[0])
    under = (row for row in chain(top, rows) if row.line >= header.line)
    return _records_under_header(under, f"{source}, row", None)


def has_header(lines: Iterator[str], expected: Collection[str]) -> bool:
    """Whether a .txt file is a table, as Excel's "Unicode Text" is, and not prose."""
    top, delimiters = _top(lines)
    try:
        delimiter, header = _find_header(top, "", delimiters, expected)
    except InputError:
        return False
    return header.filled > 1 and header.count_named(expected) >= (2 if delimiter == "," else 1)


def _top(lines: Iterator[str]) -> tuple[list[str], str]:
    """Enough lines to find the header in, and the delimiters that they may have."""
    top, size = [], 0
    for line in lines:
        top.append(line)
        size += len(line)
        if size > _CHARACTERS_SAMPLED * (1 if len(top) > _ROWS_SAMPLED else 16):
            break
    if top and (declared := _DECLARED_DELIMITER.match(top[0])):
        return ["\n", *top[1:]], declared[1]
    return top, _DELIMITERS


def _records_under_header(
    rows: Iterator[Row], where: str, delimiter: str | None
) -> Iterator[Record]:
    header = next(rows, Row(1, [], follows_gap=False))
    check_distinct(header.cells, f"{where} {header.line}")
    keys = [column_key(cell) for cell in header.cells]
    while keys and not keys[-1]:
        keys.pop()
    record = None
    for row in rows:
        if row.cells != header.cells:  # joined files repeat their header
            yield (record := _record(keys, row, f"{where} {row.line}", delimiter))
    if record:
        _refuse_totals(record)


def _filled_up(cells: list[str], width: int) -> list[str]:
    return cells + [""] * (width - len(cells))


def _refuse_totals(last: Record) -> None:
    """A spreadsheet's row of sums would be learnt as a record, and its sum as a label."""
    texts = (cell if isinstance(cell, str) else "0" for cell in last.fields.values())
    cells = [cell.strip() for cell in texts if cell.strip()]
    if len(cells) > 1 and _TOTAL.fullmatch(cells[0]) and all(map(_FIGURE.fullmatch, cells[1:])):
        raise InputError(
            f"{last.place}: the last row looks like a spreadsheet's totals. Delete it, or move it "
            "up if it is a record."
        )


def _record(keys: list[str], row: Row, place: str, delimiter: str | None) -> Record:
    if sum(map(len, row.cells)) > MAX_RECORD_CHARACTERS:
        raise too_long(place)
    cells: list[Any] = row.cells
    if delimiter is None:  # a sheet's cells cannot slip into another column
        unusable = row.unusable or {}
        cells = [unusable.get(at, cell) for at, cell in enumerate(_filled_up(cells, len(keys)))]
    elif len(cells) < len(keys) or "".join(cells[len(keys) :]).strip():
        raise InputError(
            f"{place}: the header has {len(keys)} columns and this row has {len(row.cells)}. "
            f"Give each column one cell, and put double quotes around text that holds "
            f"{delimiter!r} or a line break."
        )
    return Record({key: cell for key, cell in zip(keys, cells, strict=False) if key}, place)


def _find_header(
    top: list[str], source: str, delimiters: str, expected: Collection[str]
) -> tuple[str, Row]:
    """The delimiter and row that best explain the top of the file. The earliest wins a tie."""
    candidates = []
    for delimiter in delimiters:
        rows: list[Row] = []
        with suppress(InputError):  # a wrong delimiter may not parse; the right one reports later
            for row in islice(_rows(top, source, delimiter, strict=False), _ROWS_SAMPLED):
                rows.append(row)
        candidates += [(score, delimiter, row) for score, row in _header_candidates(rows, expected)]
    if not candidates:
        next(_rows(top, source, delimiters[0]), None)  # raises if the first row is the cause
        raise InputError(f"{source} has only empty rows. Add a header and records.")
    _, delimiter, header = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, header


def _header_candidates(
    rows: list[Row], expected: Collection[str]
) -> Iterator[tuple[tuple[float, ...], Row]]:
    for index, row in enumerate(rows[: _MAX_ROWS_ABOVE_HEADER + 1]):
        if score := _header_score(rows[:index], row, rows[index + 1 :], expected):
            yield score, row


def _header_score(
    above: list[Row], row: Row, below: list[Row], expected: Collection[str]
) -> tuple[float, ...] | None:
    """How well `row` serves as the header; None if the rows above it could be data."""
    known = row.count_named(expected)
    fitting = sum(len(other.cells) == len(row.cells) for other in below) / max(1, len(below))
    if above:
        possible_headers = above[:-1] if row.follows_gap else above
        if any(other.filled > 1 and other.count_named(expected) for other in possible_headers):
            return None  # under a header, a row is data even if its cells read like names
        widest_above = max(other.filled for other in above)
        if known:
            commented = all(other.cells[0].startswith("#") for other in above)
            under_title = row.follows_gap or commented or known > 1 or widest_above < row.filled
        else:
            under_title = widest_above == 1 < row.filled and fitting >= 0.8
        if not under_title:
            return None
    return known, row.filled > 1, fitting > 0.8, row.filled, -row.line, fitting


def _rows(
    lines: Iterable[str],
    source: str,
    delimiter: str,
    *,
    first_line: int = 1,
    padded: bool = False,
    strict: bool = True,
) -> Iterator[Row]:
    """The rows that are not empty, each with the line on which it starts."""
    line, size, follows_gap = 1, 0, False

    def counted() -> Iterator[str]:  # a row of endless quoted cells is never complete
        nonlocal size
        for text in lines:
            if (size := size + len(text)) > 2 * MAX_RECORD_CHARACTERS:
                raise too_long(f"{source}, line {line}")
            yield text

    reader = csv.reader(counted(), delimiter=delimiter, strict=strict, skipinitialspace=padded)
    try:
        while (cells := _next_row(reader)) is not None:
            is_empty = not "".join(cells).strip()
            if not is_empty and line >= first_line:
                yield Row(line, cells, follows_gap)
            line, size, follows_gap = reader.line_num + 1, 0, is_empty
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{source}, line {line}") from None
        raise InputError(
            f"{source}, line {line}: a quoted cell is not closed where it should be. Put double "
            'quotes around the whole cell, and write a quote inside it as "".'
        ) from None


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """The csv module's limit on a cell is process-wide, so it is put back after each row."""
    previous = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous)
