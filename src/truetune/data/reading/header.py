"""Finds a table's header row, and with it the separator.

The header is the first row that names the columns to read. The rows under it play no part in the
choice, except that the table is refused if it would read another way without that row. So one
added row, even above the header, cannot change how the others are read.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from truetune.data.reading.columns import Columns, why_not_a_header
from truetune.data.reading.records import CODE_FENCE, Unusable, check_distinct, column_key
from truetune.errors import InputError

NO_SEPARATOR = "\0"  # for a table of one column; text with a zero byte is refused earlier
MAX_TITLE_ROWS = 20
# This leaves room for a header of many lines, and for a second one as far below it.
TOP_ROWS = 3 * (MAX_TITLE_ROWS + 1)

_SEPARATORS = ",;\t|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)  # Excel's first line
_EMPTY_LINE = re.compile(r'[\s,;|"]*')
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
_MAX_NAME_CHARACTERS = 200


@dataclass(slots=True)
class Row:
    line: int
    cells: list[str]
    follows_gap: bool = False
    unusable: dict[int, Unusable] | None = None  # by the cell's position
    separator: str | None = None  # a sheet has none
    more_lines: int = 0  # for line breaks in quoted cells

    @property
    def last_line(self) -> int:
        return self.line + self.more_lines

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())

    @property
    def keys(self) -> list[str]:
        """The column names that this row gives as a header, without empty ones at the end."""
        keys = [column_key(cell) for cell in self.cells]
        while keys and not keys[-1]:
            keys.pop()
        return keys

    @property
    def has_number(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.cells))

    def count_named(self, names: Collection[str], longest: int = _MAX_NAME_CHARACTERS) -> int:
        keys = {column_key(cell) for cell in self.cells if len(cell) <= longest}
        return len(keys.intersection(names))


def is_empty_line(line: str) -> bool:
    return bool(_EMPTY_LINE.fullmatch(line) or CODE_FENCE.fullmatch(line))


def rows_starting_on(lines: Sequence[str], flags: Columns) -> list[Row]:
    """Splits the row that starts on each line by the separator that suits that row best."""
    rows: list[Row] = []
    separators, follows_gap = _SEPARATORS, False
    for index, line in enumerate(lines):
        if declared := _DECLARED_SEPARATOR.fullmatch(line):
            separators = _SEPARATORS + declared[1]
        elif is_empty_line(line):
            follows_gap = True
        else:
            row = _best_split(lines[index : index + MAX_TITLE_ROWS + 1], separators, flags)
            rows.append(replace(row, line=index + 1, follows_gap=follows_gap))
            follows_gap = False
    return rows


def _best_split(lines: Sequence[str], separators: str, flags: Columns) -> Row:
    splits = []
    for separator in NO_SEPARATOR + separators:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        with suppress(csv.Error):  # a cell is too long to be a name
            cells = next(reader)
            splits.append(Row(0, cells, separator=separator, more_lines=reader.line_num - 1))
    if headers := [row for row in splits if _names_the_columns(row, flags)]:
        return max(headers, key=lambda row: len(row.cells))
    widest = max(splits, key=lambda row: row.filled, default=Row(0, [lines[0]]))
    return replace(widest, more_lines=max((row.more_lines for row in splits), default=0))


def find_header(top: Sequence[Row], flags: Columns, where: str, notes: list[str]) -> Row:
    """Chooses among the first rows that are not empty, and notes those that it passes over.

    `where` is a place without its number, such as "train.csv, line".
    """
    candidates = (index for index, row in enumerate(top) if _names_the_columns(row, flags))
    index = next(candidates, len(top))
    if index > MAX_TITLE_ROWS or index == len(top):
        raise _no_header(top[: MAX_TITLE_ROWS + 1], flags, where)
    header, above = top[index], list(top[:index])
    if not _are_titles(above, header, flags):
        raise InputError(
            f"{where} {header.line}: this row names the columns, but the rows above it look like "
            "records. Delete them if they are a title, or name the columns of the real header "
            "with flags such as --text_column."
        )
    if (later := next(candidates, None)) is not None:
        _refuse_second_header(above, header, top[index + 1 : later], top[later], flags, where)
    check_distinct(header.cells, f"{where} {header.line}")
    if above:
        rows = "1 row above it was" if index == 1 else f"{index} rows above it were"
        notes.append(f"{where} {header.line} is the header; {rows} not read.")
    if len(header.keys) == 1 and (width := _usual_width(top[index + 1 :])) > 1:
        notes.append(
            f"{where} {header.line} was read as a header of one column, but the rows under it "
            f"seem to have {width}. If it is a title, delete it, or name the real header's "
            "columns with flags such as --text_column."
        )
    return header


def _usual_width(rows: Sequence[Row]) -> int:
    """The number of cells that at least half of the rows have by one separator, or else 1."""
    shapes = Counter((row.separator, len(row.keys)) for row in rows)
    widths = (width for (_, width), count in shapes.items() if count >= max(2, len(rows) / 2))
    return max(widths, default=1)


def _names_the_columns(row: Row, flags: Columns) -> bool:
    known = row.count_named(flags.expected)
    if known == 1 and row.has_number and not flags.are_named:
        return False  # it is more likely a record, such as `3,review,4`
    return known > 0 and why_not_a_header(flags, row.keys) is None


def _are_titles(above: Sequence[Row], header: Row, flags: Columns) -> bool:
    """A row as wide as the header could be a record, so it takes two signs that it is not."""
    if len(above) > MAX_TITLE_ROWS or any(row.last_line >= header.line for row in above):
        return False
    wide = [row for row in above if row.filled >= header.filled and row.cells[0][:1] != "#"]
    if not wide:
        return True
    is_well_named = flags.are_named or header.count_named(flags.expected) >= min(2, header.filled)
    signs = [is_well_named, header.follows_gap, len(wide) == 1]
    return signs.count(True) >= 2 and not header.has_number


def _refuse_second_header(
    above: list[Row], header: Row, between: Sequence[Row], second: Row, flags: Columns, where: str
) -> None:
    """Refuses a table in which `second` would be the header if the first one were not there."""
    if (second.keys, second.separator) == (header.keys, header.separator):
        return
    between = [row for row in between if row.line > header.last_line]
    if not between and header.follows_gap:
        second = replace(second, follows_gap=True)
    if _are_titles([*above, *between], second, flags):
        raise InputError(
            f"{where} {second.line}: this row and number {header.line} could each be the header. "
            "Delete one of them. If this one is a record, move it down, or name the columns with "
            "flags such as --text_column."
        )


def _no_header(top: Sequence[Row], flags: Columns, where: str) -> InputError:
    """Explains the fault of the row that is most like a header."""
    first_wide = next((row for row in top if row.filled > 1), top[0])
    named = [row for row in top if row.count_named(flags.expected) and not row.has_number]
    row = max(named, key=lambda row: row.count_named(flags.expected), default=first_wide)
    cause = why_not_a_header(flags, row.keys) or (
        "this row holds a number, as a record would. If it is the header, name its columns with "
        "flags such as --text_column."
    )
    remedy = "" if named else " If the table has no header row, add one."
    return InputError(f"{where} {row.line}: {cause}{remedy}")
