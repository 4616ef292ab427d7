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
_ROWS_SAMPLED = 60
_MAX_ROWS_ABOVE_HEADER = 20


@dataclass(frozen=True)
class _Row:
    line: int
    cells: list[str]
    follows_gap: bool

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def table_records(text: str, source: str, expected: Collection[str]) -> list[Record]:
    """One record for each row under the header. A row that does not fit the header is an error."""
    with _long_cells_allowed():
        delimiters = _DELIMITERS
        if declared := _DECLARED_DELIMITER.match(text):
            delimiters, text = declared[1], text[declared.end() - 1 :]
        delimiter, header = _find_header(text, source, delimiters, expected)
        check_distinct(header.cells, f"{source}, line {header.line}")
        keys = [column_key(cell) for cell in header.cells]
        while keys and not keys[-1]:
            keys.pop()
        padded = len(keys) > 1 and all(cell.startswith(" ") for cell in header.cells[1 : len(keys)])
        rows = _rows(text, source, delimiter, after_line=header.line, padded=padded)
        return [
            _record(keys, row, f"{source}, line {row.line}", delimiter)
            for row in rows
            if row.cells != header.cells  # joined files repeat their header
        ]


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
    known = len({column_key(cell) for cell in row.cells if len(cell) < 200} & {*expected})
    fitting = sum(len(other.cells) == len(row.cells) for other in below) / max(1, len(below))
    if above:
        widest_above = max(other.filled for other in above)
        if known:
            under_title = row.follows_gap or widest_above < row.filled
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
    after_line: int = 0,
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
            if not is_empty and line > after_line:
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
