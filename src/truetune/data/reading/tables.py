"""Reads the rows under a table's header as records, each by itself and strictly."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice, zip_longest
from typing import Any

from truetune.data.reading.columns import USUAL_NAMES, Columns
from truetune.data.reading.header import (
    NO_SEPARATOR,
    TOP_ROWS,
    Row,
    find_header,
    is_empty_line,
    rows_starting_on,
)
from truetune.data.reading.records import (
    CODE_FENCE,
    MAX_RECORD_CHARACTERS,
    Record,
    column_key,
    quoted,
    too_long,
)
from truetune.errors import InputError

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)
_FIGURE = re.compile(r"-?[\d., ]+")
_MAX_TOP_LINES = 100_000  # empty ones included
_LONGEST_LIKELY_NAME = 40
_HOW_TO_QUOTE = 'Put double quotes around the whole cell, and write a quote inside it as "".'


def table_records(
    lines: Iterator[str], source: str, flags: Columns, notes: list[str], is_private: bool
) -> Iterator[Record]:
    """Yields a record for each row under the header. A row that does not fit it is an error."""
    top, where = _top(lines), f"{source}, line"
    if not (top_rows := rows_starting_on(top, flags)):
        raise InputError(f"{source} has only empty rows. Add a header and records.")
    header = find_header(top_rows, flags, where, notes)
    rows = _rows(chain(top[header.line - 1 :], lines), header, where, notes, is_private)
    return _records_under_header(rows, flags, where, notes)


def sheet_records(
    rows: Iterator[Row], source: str, flags: Columns, notes: list[str]
) -> Iterator[Record]:
    """Does the same for a spreadsheet's rows, which end at their last filled cell."""
    if not (top := list(islice(rows, TOP_ROWS))):
        return iter(())
    header = find_header(top, flags, where := f"{source}, row", notes)
    under = (row for row in chain(top, rows) if row.line >= header.line)
    return _records_under_header(under, flags, where, notes)


def _top(lines: Iterator[str]) -> list[str]:
    top, filled = [], 0
    for line in islice(lines, _MAX_TOP_LINES):
        top.append(line)
        filled += not is_empty_line(line)
        if filled == TOP_ROWS:
            break
    return top


def _records_under_header(
    rows: Iterator[Row], flags: Columns, where: str, notes: list[str]
) -> Iterator[Record]:
    keys = (header := next(rows)).keys
    names = (USUAL_NAMES | set(keys)) - {""}
    in_use = flags.expected.intersection(keys)
    longest = 2 * max(map(len, names))  # with room for spaces
    record, repeats, doubtful = None, [], 0
    for row in rows:
        known = row.count_named(names, longest)
        if known and row.keys == keys:  # joined files repeat their header
            repeats.append(row.line)
            continue
        if known > 1 and (known == row.filled or 1 < len(in_use) == row.count_named(in_use)):
            raise _second_header(f"{where} {row.line}", "save the data as JSON Lines")
        if known and row.filled > 1 and not row.has_number:
            shared = [key for key in row.keys if key and key in keys]
            is_short = max(map(len, row.cells)) <= _LONGEST_LIKELY_NAME
            if shared and is_short:
                remedy = (
                    f"rename the column {quoted(shared[0])} in the header, and pass the new name "
                    "to its flag, such as --text_column"
                )
                raise _second_header(f"{where} {row.line}", remedy)
            if shared or is_short:  # words such as "review" are too common in records to refuse
                doubtful = doubtful or row.line
        yield (record := _record(header.cells, keys, row, f"{where} {row.line}"))
    if repeats:
        notes.append(
            f"{where} {repeats[0]} repeats the header. Such rows were not read: {len(repeats):,}."
        )
    if doubtful:
        notes.append(
            f"{where} {doubtful} holds a column's name, and was read as a record. If it is a "
            "second header, save the two tables as two files in one folder."
        )
    if record:
        _refuse_totals(record)


def _second_header(place: str, if_a_record: str) -> InputError:
    return InputError(
        f"{place}: this row looks like a second header, with other columns or another order. Save "
        f"the two tables as two files in one folder. If it is a record, {if_a_record}."
    )


def _refuse_totals(last: Record) -> None:
    """A spreadsheet's row of sums would be learnt as a record, and its sum as a label."""
    texts = (cell if isinstance(cell, str) else "0" for cell in last.fields.values())
    cells = [cell.strip() for cell in texts if cell.strip()]
    if len(cells) > 1 and _TOTAL.fullmatch(cells[0]) and all(map(_FIGURE.fullmatch, cells[1:])):
        raise InputError(
            f"{last.place}: the last row looks like a spreadsheet's totals. Delete it, or move it "
            "up if it is a record."
        )


def _record(names: list[str], keys: list[str], row: Row, place: str) -> Record:
    if sum(map(len, row.cells)) > MAX_RECORD_CHARACTERS:
        raise too_long(place)
    cells: list[Any] = row.cells
    if row.separator is None:  # a sheet's cells cannot slip into another column
        unusable, missing = row.unusable or {}, len(keys) - len(cells)
        cells = [unusable.get(at, cell) for at, cell in enumerate(cells + [""] * missing)]
    elif len(cells) < len(keys) or "".join(cells[len(keys) :]).strip():
        raise InputError(
            f"{place}: the header has {len(keys)} columns and this row has {len(row.cells)}. "
            f"Give each column one cell, and put double quotes around text that holds "
            f"{row.separator!r} or a line break."
        )
    fields = {key: cell for key, cell in zip(keys, cells, strict=False) if key}
    return Record(fields, place, as_written=partial(_as_written, names[: len(keys)], cells))


def _as_written(names: list[str], cells: list[Any]) -> dict[str, Any]:
    """A column with no name is named as pandas does, unless it is the first, such as an index."""
    written = {}
    for at, (name, cell) in enumerate(zip_longest(names, cells, fillvalue="")):
        if at and not column_key(name):
            name = f"Unnamed: {at}"
            while name in names:
                name += "_"
        if at < len(names) or not isinstance(cell, str) or cell.strip():
            written[name] = cell
    return written


def _rows(
    lines: Iterable[str], header: Row, where: str, notes: list[str], is_private: bool
) -> Iterator[Row]:
    """Yields the header, with which `lines` starts, and the later rows that are not empty."""
    lines, separator = iter(lines), header.separator or NO_SEPARATOR
    first = next(lines)
    later_names = [name for name in first.rstrip().split(separator)[1:] if name]
    is_padded = bool(later_names) and all(name.startswith(" ") for name in later_names)
    line, size = header.line, 0
    written: list[str] = []  # the lines of the row that is being read
    joins = []  # the length and the first line of each row that may be several

    def counted() -> Iterator[str]:  # a row of endless quoted cells is never complete
        nonlocal size
        for text in chain([first], lines):
            if (size := size + len(text)) > 2 * MAX_RECORD_CHARACTERS:
                raise too_long(f"{where} {line}")
            written.append(text)
            yield text

    reader = csv.reader(counted(), delimiter=separator, strict=True, skipinitialspace=is_padded)
    try:
        while (cells := _next_row(reader)) is not None:
            if len(written) > 1 and line > header.line and _are_rows(written, cells, separator):
                joins.append((len(written), line))
            if is_private and _has_closing_quote(cells, written):
                raise InputError(
                    f"{where} {line}: a cell ends with a quote that it does not open, so a quote "
                    f"in another record could join the rows between them. {_HOW_TO_QUOTE}"
                )
            if "".join(cells).strip() and not CODE_FENCE.fullmatch(written[0]):
                yield Row(line, cells, separator=separator)
            line, size = line + len(written), 0
            written.clear()
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(f"{where} {line}") from None
        raise InputError(
            f"{where} {line}: a quoted cell is not closed where it should be. {_HOW_TO_QUOTE}"
        ) from None
    if joins:  # a valid cell of several lines can have the same bytes, so this is no error
        length, start = max(joins)
        notes.append(
            f"{where} {start}: quotes join {length:,} lines that look like rows into one record. "
            f"Such records: {len(joins):,}. If the quotes are part of the text, correct them. "
            f"{_HOW_TO_QUOTE}"
        )


def _are_rows(written: list[str], cells: list[str], separator: str) -> bool:
    """Whether most lines of one row could be rows themselves, which two stray quotes joined."""
    are_wide = [line.count(separator) >= len(cells) - 1 for line in written if line.strip()]
    return 2 * sum(are_wide) > len(are_wide)


def _has_closing_quote(cells: list[str], written: list[str]) -> bool:
    """Whether an unquoted cell could close a quote that an earlier row left open.

    Where no cell can, an open quote always ends in an error, and never in a cell of several rows.
    """
    for cell in cells:
        if cell.endswith('"') and cell.count('"') % 2:
            as_quoted = '"' + cell.replace('"', '""') + '"'
            if as_quoted not in "".join(written):
                return True
    return False


def _next_row(reader: Iterator[list[str]]) -> list[str] | None:
    """The csv module's limit on a cell is process-wide, so it is put back after each row."""
    previous = csv.field_size_limit(MAX_RECORD_CHARACTERS)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous)
