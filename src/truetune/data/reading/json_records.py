"""Reads records from JSON: an array of objects, or objects one after another as in JSON Lines."""

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from truetune.data.reading.records import (
    CODE_FENCE,
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    Record,
    WrittenNumber,
    check_distinct,
    column_key,
    quoted,
    too_long,
)
from truetune.errors import InputError

_SPACE = re.compile(rf"(?:\s+|{CODE_FENCE.pattern})*+")
_WRAPPER = re.compile(r'\{\s*"(data|records|rows|examples|items)"\s*:\s*(?=\[\s*\{)')
_STARTS_AS_COLUMNS = re.compile(r'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')
_HOW_TO_SAVE = 'Save one object for each record, as pandas does with to_json(orient="records").'
_CHARACTERS_AT_A_TIME = 1 << 20


class _Members(list[tuple[str, Any]]):
    """An object as it was written, so that a repeated key is seen and not overwritten."""


def json_records(pieces: Iterator[str], source: str, expected: Collection[str]) -> Iterator[Record]:
    """Yields a record for each object, with the line on which it starts."""
    return _Scanner(pieces, source, expected).records()


def refuse_whole_table(record: Record) -> None:
    """Names the cause if a file's only record is really all the records, saved as one object."""
    cells = list(record.fields.values())
    lists = [cell for cell in cells if isinstance(cell, list) and len(cell) > 1]
    are_columns = len(cells) > 0 and all(isinstance(cell, dict) for cell in cells)
    are_lists = len(lists) == len(cells) > 0 and not any(isinstance(c[0], dict) for c in lists)
    if are_columns or are_lists or isinstance(record.fields.get("data"), list):
        raise InputError(
            f"{record.place}: this one object seems to hold the whole table. {_HOW_TO_SAVE}"
        )


class _Scanner:
    """Walks the outer punctuation itself, to know each record's line; `json` parses the rest.

    It holds enough text ahead of its position for the longest record that is allowed.
    """

    def __init__(self, pieces: Iterator[str], source: str, expected: Collection[str]) -> None:
        self._pieces, self._source, self._expected = pieces, source, expected
        self._text, self._position, self._line, self._has_all = "", 0, 1, False
        self._decoder = json.JSONDecoder(object_pairs_hook=_Members, parse_float=WrittenNumber)
        self._advance(0)

    def records(self) -> Iterator[Record]:
        if (wrapper := self._wrapper()) and not self._is_one_of_several():
            self._advance(wrapper.end())
            yield from self._array()
            if not self._take("}") or self._position < len(self._text):
                raise InputError(
                    f"{self._place()}: more follows the list of records. Save the list alone."
                )
        while self._position < len(self._text):
            if self._text[self._position] == "[":
                yield from self._array()
                continue
            starts_as_wrapper = self._wrapper()
            record = self._record(self._place())
            if starts_as_wrapper and len(record.fields) == 1:
                raise InputError(
                    f"{record.place}: this list of records is not alone in the file. "
                    "Save the list alone."
                )
            yield record
            self._take(",")

    def _wrapper(self) -> re.Match[str] | None:
        """Matches the start of `{"data": [records]}`, unless a flag names that field."""
        wrapper = _WRAPPER.match(self._text, self._position)
        return None if wrapper is None or wrapper[1] in self._expected else wrapper

    def _is_one_of_several(self) -> bool:
        """Whether a whole object stands here and another follows, as in JSON Lines."""
        try:
            _, end = self._decoder.raw_decode(self._text, self._position)
        except (ValueError, RecursionError):  # it is too long for a record, or is reported later
            return False
        return self._text[end:].lstrip(" \t\n,").startswith("{")

    def _array(self) -> Iterator[Record]:
        self._take("[")
        number = 0
        while not self._take("]"):
            number += 1
            yield self._record(f"{self._place()}, record {number}")
            if not self._take(",") and not self._text.startswith("]", self._position):
                raise InputError(
                    f'{self._place()}: "," or "]" is missing after record {number}. '
                    "Add it, or copy the file again if it was cut short."
                )

    def _record(self, place: str) -> Record:
        try:
            value, end = self._decoder.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            raise self._invalid(error, place) from None
        except RecursionError:
            raise _too_deep(place) from None
        except ValueError:  # Python refuses integers of thousands of digits
            raise InputError(f"{place}: a number is too long. Put it in quotes.") from None
        if end - self._position > MAX_RECORD_CHARACTERS:
            raise self._too_long(place)
        if not isinstance(value, _Members):
            raise InputError(
                f'{place}: a record must be an object with named fields, like {{"text": "..."}}.'
            )
        fields = {column_key(name): _plain(field, place, 2) for name, field in value}
        if len(fields) < len(value):
            check_distinct((name for name, _ in value), place)
        self._advance(end)
        return Record(fields, place, as_written=partial(_as_written, value))

    def _invalid(self, error: json.JSONDecodeError, place: str) -> InputError:
        runs_on = error.msg.startswith("Unterminated") and not self._has_all
        if runs_on or error.pos - self._position > MAX_RECORD_CHARACTERS:
            return self._too_long(place)
        line = self._line + self._text.count("\n", self._position, error.pos)
        return InputError(
            f"{place}: this is not valid JSON ({error.msg.removesuffix(' at')} at line {line}, "
            f"before {quoted(self._text[error.pos : error.pos + 20])}). Mend or remove the record."
        )

    def _too_long(self, place: str) -> InputError:
        if _STARTS_AS_COLUMNS.match(self._text, self._position):
            return InputError(f"{place}: this one object holds whole columns. {_HOW_TO_SAVE}")
        return too_long(place)

    def _take(self, punctuation: str) -> bool:
        found = self._text.startswith(punctuation, self._position)
        if found:
            self._advance(self._position + 1)
        return found

    def _advance(self, position: int) -> None:
        """Moves to `position`, and past any space after it."""
        while True:
            if space := _SPACE.match(self._text, position):
                position = space.end()
            self._line += self._text.count("\n", self._position, position)
            self._position = position
            if self._has_all or len(self._text) - position > MAX_RECORD_CHARACTERS + 100:
                return
            more = self._more_text()
            self._text, self._has_all = self._text[position:] + more, not more
            self._position = position = 0

    def _more_text(self) -> str:
        pieces, size = [], 0
        for piece in self._pieces:
            pieces.append(piece)
            if (size := size + len(piece)) >= _CHARACTERS_AT_A_TIME:
                break
        return "".join(pieces)

    def _place(self) -> str:
        return f"{self._source}, line {self._line}"


def _plain(value: Any, place: str, depth: int) -> Any:
    if isinstance(value, WrittenNumber):
        # A cell is text to learn. Deeper down, as in a tool's arguments, templates want a number.
        return str(value) if depth == 2 else float(value)
    if not isinstance(value, list):
        return value
    if depth > MAX_NESTING:
        raise _too_deep(place)
    if isinstance(value, _Members):
        members = {name: _plain(member, place, depth + 1) for name, member in value}
        if len(members) < len(value):
            check_distinct((name for name, _ in value), place)
        return members
    return [_plain(element, place, depth + 1) for element in value]


def _as_written(value: Any) -> Any:
    if isinstance(value, _Members):
        return {name: _as_written(member) for name, member in value}
    return list(map(_as_written, value)) if isinstance(value, list) else value


def _too_deep(place: str) -> InputError:
    return InputError(f"{place}: this record is nested more than {MAX_NESTING} deep. Flatten it.")
