"""Turns a record into an example: the text in its chosen columns, which must be filled."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from truetune.data.reading.columns import Columns, Kind
from truetune.data.reading.messages import Turn, structured, tools_of, turns_of
from truetune.data.reading.records import (
    MAX_RECORD_CHARACTERS,
    BadRecordError,
    Record,
    Unusable,
    check_nested,
    check_whole_characters,
    quoted,
    too_long,
)
from truetune.errors import InputError

# Not 007 or 1E5, which are more likely codes.
_NUMBER = re.compile(r"-?(?!0\d)\d{1,18}(\.\d{1,18})?([eE][+-]\d{1,2})?")
# R, SQL, pandas and spreadsheets write these for no value. "None" and "na" are often real classes.
_MISSING_VALUE = re.compile(
    r"NA|N/A|n/a|<NA>|NULL|[Nn]ull|NaN|nan|\\N|#N/A|#(DIV/0|NULL|NUM|REF|VALUE)!|#NAME\?"
)


@dataclass(frozen=True, slots=True)
class Example:
    """Plain text has no prompt; labelled text is the prompt, with its label as the target."""

    prompt: str
    target: str
    place: str
    turns: tuple[Turn, ...] = ()  # of a conversation, which has no prompt or target
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] | None = None
    prompt_turns: int = 0  # how many turns come before the completion, or the last answer
    user: int = 0  # a hash of their name; 0 without a user column
    cells: Mapping[str, Any] | None = None  # of a task's own columns: each is a text or a list

    def is_held_out(self, fraction: float) -> bool:
        """Only the example's user, or else its prompt, decides whether it is held out.

        So no record can move another between the sets, and a prompt's references stay together.
        """
        if self.user:
            return self.user < fraction * 2**64
        turns = self.turns[: self.prompt_turns] or self.turns
        spoken = json.dumps([turn[:2] for turn in turns]) if turns else ""
        return _hashed((spoken or self.prompt or self.target).strip()) < fraction * 2**64


@dataclass(frozen=True)
class Examples:
    """A source's examples. Passing `columns` for another source reads that one the same way."""

    kind: Kind
    columns: Columns
    items: Iterable[Example]  # may be gone through more than once
    skipped: int = 0
    source: str = "the data"
    skips_bad_records: bool = False
    label_places: Mapping[str, str] = field(default_factory=dict)  # where each is first seen
    classes: tuple[str, ...] = ()  # if the files declare them
    notes: tuple[str, ...] = ()  # on rows of the files that were not read


def example_of(record: Record, columns: Columns, labels: Collection[str] = ()) -> Example:
    """Raises BadRecordError if a cell that is needed cannot be used. `labels` are declared ones."""
    example = _content_of(record, columns)
    if (column := columns.label_column) and _MISSING_VALUE.fullmatch(label := example.target):
        declared = (*labels, *(record.classes or {}).get(column, ()))
        if label not in declared:
            raise BadRecordError(
                f'column "{column}" holds {quoted(label)}, which marks a missing value. Fill it '
                "in, or list it in --labels if it is a class"
            )
    if columns.user_column is None:
        return example
    return replace(example, user=_user_number(label_of(_filled(record, columns.user_column))))


class UserIds:
    """Gives each user's name its number, and remembers how the name was first spelled."""

    def __init__(self) -> None:
        self._first: dict[int, tuple[str, str]] = {}

    def __call__(self, cell: object, place: str) -> int:
        """The number depends on this cell alone. Names that differ only in case are refused.

        They may be one user, who would be protected as two, or two who would count as one.
        """
        try:
            name = label_of(_filled(Record({"user": cell}, place), "user"))
        except BadRecordError:
            raise InputError(
                f"{place}: the user's name is empty, or is not a string or a number. Fill it in."
            ) from None
        number = _user_number(name)
        first_name, first_place = self._first.setdefault(number, (name, place))
        if first_name != name:
            raise InputError(
                f"{place}: the user {quoted(name)} is spelled {quoted(first_name)} at "
                f"{first_place}. Use one spelling for one person, or give two people names that "
                "differ in more than letter case."
            )
        return number


def _user_number(name: str) -> int:
    return _hashed(name.casefold())


def _hashed(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _content_of(record: Record, columns: Columns) -> Example:
    if columns.task_columns:
        cells = {name: _text_or_list(record, name) for name in columns.task_columns}
        return Example(str(cells[columns.task_columns[0]]), "", record.place, cells=cells)
    if columns.messages_column:
        return _conversation(record, columns.messages_column, columns.completion_column)
    if columns.target_column:
        prompt = _filled(record, columns.prompt_column)
        if (context := _cell(record, columns.context_column)).strip():
            prompt = f"{prompt}\n\n{context}"
        return Example(prompt, _filled(record, columns.target_column), record.place)
    text = _filled(record, columns.text_column)
    if not columns.label_column:
        return Example("", text, record.place)
    return Example(text, label_of(_filled(record, columns.label_column)), record.place)


def label_of(cell: str) -> str:
    """Gives a whole number one spelling, since spreadsheets also save 1 as 1.0 or 1E+00."""
    label = unicodedata.normalize("NFC", cell.strip())
    if _NUMBER.fullmatch(label) and (number := Decimal(label)) == int(number):
        return str(int(number))
    return label


def _conversation(record: Record, column: str, completion: str | None) -> Example:
    fields = record.fields
    turns = turns_of(fields.get(column), column)
    system = _cell(record, "system")  # ShareGPT keeps it beside the turns
    if system.strip() and not any(turn.role == "system" for turn in turns):
        turns = (Turn("system", system), *turns)
    given = max((n for n, turn in enumerate(turns) if turn.role == "assistant"), default=0)
    if completion:
        given, turns = len(turns), tuple(turn._replace(weight=0) for turn in turns)
        turns += turns_of(fields.get(completion), completion)
    if not any(turn.is_supervised for turn in turns):
        raise BadRecordError('no turn has the role "assistant" and something to learn. Add one')
    options = structured(fields.get("chat_template_kwargs"), 'column "chat_template_kwargs"') or {}
    if not isinstance(options, dict) or "chat_template" in options:
        raise BadRecordError('"chat_template_kwargs" is not an object of variables. Correct it')
    return Example("", "", record.place, turns, tools_of(fields.get("tools")), options, given)


def _text_or_list(record: Record, column: str) -> str | list[Any]:
    if isinstance(value := record.fields.get(column), list):
        check_nested(value, f'column "{column}"')
        return value
    return _filled(record, column)


def _filled(record: Record, column: str | None) -> str:
    text = _cell(record, column)
    if not text.strip():
        state = "empty" if column in record.fields else "missing"
        raise BadRecordError(f'column "{column}" is {state}. Fill it in')
    return text


def _cell(record: Record, column: str | None) -> str:
    value = record.fields.get(column) if column else None
    if isinstance(value, str):
        if len(value) > MAX_RECORD_CHARACTERS:
            raise too_long(record.place)
        check_whole_characters(value, f'column "{column}"')
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, Unusable):
        raise BadRecordError(f'column "{column}" holds {value.what}. {value.remedy}')
    if isinstance(value, list | dict):
        what = "a list" if isinstance(value, list) else "an object"
        raise BadRecordError(f'column "{column}" holds {what}. Make it a string')
    return str(value).lower()  # numbers and true/false, as JSON spells them
