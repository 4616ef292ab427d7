"""Records from JSON: an array of objects, or objects one after another as in JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from truetune.data.records import (
    MAX_NESTING,
    MAX_RECORD_CHARACTERS,
    Record,
    check_distinct,
    column_key,
    quoted,
    too_long,
)
from truetune.errors import InputError

_SPACE = re.compile(r"\s*")
_WRAPPER = re.compile(r'\{\s*"(?:data|records|rows|examples|items)"\s*:\s*(?=\[\s*\{)')


class _Members(list[tuple[str, Any]]):
    """An object as it was written, so that a repeated key is seen and not overwritten."""


def json_records(pieces: Iterator[str], source: str) -> Iterator[Record]:
    """One record for each object, with the line on which it starts."""
    return _Scanner(pieces, source).records()


class _Scanner:
    """Walks the outer punctuation itself, to know each record's line; `json` parses the rest.

    It holds enough text ahead of its position for the longest record that is allowed.
    """

    def __init__(self, pieces: Iterator[str], source: str) -> None:
        self._pieces, self._source = pieces, source
        self._text, self._position, self._line, self._has_all = "", 0, 1, False
        self._decoder = json.JSONDecoder(object_pairs_hook=_Members)
        self._advance(0)

    def records(self) -> Iterator[Record]:
        if wrapper := _WRAPPER.match(self._text, self._position):
            self._advance(wrapper.end())
            yield from self._array()
            if not self._take("}") or self._position < len(self._text):
                raise InputError(
                    f"{self._place()}: more follows the list of records. Save the list alone."
                )
        while self._position < len(self._text):
            if self._text[self._position] == "[":
                yield from self._array()
            else:
                yield self._record(self._place())
                self._take(",")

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
            raise too_long(place)
        if not isinstance(value, _Members):
            raise InputError(
                f'{place}: a record must be an object with named fields, like {{"text": "..."}}.'
            )
        fields = {column_key(name): _plain(field, place, 2) for name, field in value}
        if len(fields) < len(value):
            check_distinct((name for name, _ in value), place)
        self._advance(end)
        return Record(fields, place)

    def _invalid(self, error: json.JSONDecodeError, place: str) -> InputError:
        runs_on = error.msg.startswith("Unterminated") and not self._has_all
        if runs_on or error.pos - self._position > MAX_RECORD_CHARACTERS:
            return too_long(place)
        line = self._line + self._text.count("\n", self._position, error.pos)
        return InputError(
            f"{place}: this is not valid JSON ({error.msg.removesuffix(' at')} at line {line}, "
            f"before {quoted(self._text[error.pos : error.pos + 20])}). Mend or remove the record."
        )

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
            piece = next(self._pieces, None)
            self._text, self._has_all = self._text[position:] + (piece or ""), piece is None
            self._position = position = 0

    def _place(self) -> str:
        return f"{self._source}, line {self._line}"


def _plain(value: Any, place: str, depth: int) -> Any:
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


def _too_deep(place: str) -> InputError:
    return InputError(f"{place}: this record is nested more than {MAX_NESTING} deep. Flatten it.")
