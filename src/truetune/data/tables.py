"""Records from delimited text: finds the delimiter and the header, then reads strictly."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice

from truetune.data.records import (
    MAX_RECORD_CHARACTERS,
    Record,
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
_MAX_ROWS_ABOVE_HEADER = 20
_MAX_NAME_CHARACTERS = 200


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]
    follows_gap: bool

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    def count_named(self, names: Collection[str]) -> int:
        keys = {column_key(cell) for cell in self.cells if len(cell) <= _MAX_NAME_CHARACTERS}
        return len(keys.intersection(names))


def table_records(text: str, source: str, expected: Collection[str]) -> list[Record]:
    """One record for each row under the header. A row that does not fit the header is an error."""
    with _long_cells_allowed():
        delimiters = _DELIMITERS
        if declared := _DECLARED_DELIMITER.match(text):
            delimiters, text = declared[1], text[declared.end() - 1 :]
        delimiter, header = _find_header(text, source, delimiters, expected)
        later_names = [cell for cell in header.cells[1:] if cell]
        padded = bool(later_names) and all(name.startswith(" ") for name in later_names)
        rows = _rows(text, source, delimiter, first_line=header.line, padded=padded)
        records = _records_under_header(rows, source, delimiter)
    if records:
        _refuse_totals(records[-1])
    return records


def _records_under_header(rows: Iterator[_Row], source: str, delimiter: str) -> list[Record]:
    header = next(rows, _Row(1, [], follows_gap=False))
    check_distinct(header.cells, f"{source}, line {header.line}")
    keys = [column_key(cell) for cell in header.cells]
    while keys and not keys[-1]:
        keys.pop()
    return [
        _record(keys, row, f"{source}, line {row.line}", delimiter)
        for row in rows
        if row.cells != header.cells  # joined files repeat their header
    ]


def _refuse_totals(last: Record) -> None:
    """A spreadsheet's row of sums would be learnt as a record, and its sum as a label."""
    cells = [cell.strip() for cell in last.fields.values() if cell.strip()]
    if len(cells) > 1 and _TOTAL.fullmatch(cells[0]) and all(map(_FIGURE.fullmatch, cells[1:])):
        raise InputError(
            f"{last.place}: the last row looks like a spreadsheet's totals. Delete it, or move it "
            "up if it is a record."
        )


def _record(keys: list[str], row: _Row, place: str, delimiter: str) -> Record:
    if sum(map(len, row.cells)) > MAX_RECORD_CHARACTERS:
        raise too_long(place)
    if len(row.cells) < len(keys) or any(cell.strip() for cell in row.cells[len(keys) :]):
        raise InputError(
            f"{place}: the header has {len(keys)} columns and this row has {len(row.cells)}. "
            f"Give each column one cell, and put double quotes around text that holds "
            f"{delimiter!r} or a line break."
        )
    return Record({key: cell for key, cell in zip(keys, row.cells, strict=False) if key}, place)


def _find_header(
    text: str, source: str, delimiters: str, expected: Collection[str]
) -> tuple[str, _Row]:
    """The delimiter and row that best explain the top of the file. The earliest wins a tie."""
    candidates = []
    for delimiter in delimiters:
        rows: list[_Row] = []
        with suppress(InputError):  # a wrong delimiter may not parse; the right one reports later
            for row in islice(_rows(text, source, delimiter, strict=False), _ROWS_SAMPLED):
                rows.append(row)
        for index, row in enumerate(rows[: _MAX_ROWS_ABOVE_HEADER + 1]):
            if score := _header_score(rows[:index], row, rows[index + 1 :], expected):
                candidates.append((score, delimiter, row))
    if not candidates:
        next(_rows(text, source, delimiters[0]), None)  # raises if the first row is the cause
        raise InputError(f"{source} has only empty rows. Add a header and records.")
    _, delimiter, header = max(candidates, key=lambda candidate: candidate[0])
    return delimiter, header


def _header_score(
    above: list[_Row], row: _Row, below: list[_Row], expected: Collection[str]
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
    text: str,
    source: str,
    delimiter: str,
    *,
    first_line: int = 1,
    padded: bool = False,
    strict: bool = True,
) -> Iterator[_Row]:
    """The rows that are not empty, each with the line on which it starts."""
    lines = (match[0] for match in re.finditer(r"[^\n]*\n|[^\n]+", text))
    reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=padded)
    line, follows_gap = 1, False
    try:
        for cells in reader:
            is_empty = not any(cell.strip() for cell in cells)
            if not is_empty and line >= first_line:
                yield _Row(line, cells, follows_gap)
            line, follows_gap = reader.line_num + 1, is_empty
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{source}, line {line}") from None
        raise InputError(
            f"{source}, line {line}: a quoted cell is not closed where it should be. Put double "
            'quotes around the whole cell, and write a quote inside it as "".'
        ) from None


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    """The csv module's limit is process-wide, so it is put back afterwards."""
    previous = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)
