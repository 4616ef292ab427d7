"""Turns a record into an example: the text in its chosen columns, which must be filled."""

import hashlib
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any

from truetune.data.reading.columns import LABEL_KINDS, Columns, Kind
from truetune.data.reading.lists import (
    LABEL_SEPARATOR,
    WORD_SEPARATOR,
    common_prefix_length,
    items_of,
)
from truetune.data.reading.messages import Turn, holds_turns, structured, tools_of, turns_of
from truetune.data.reading.records import (
    MAX_RECORD_CHARACTERS,
    BadRecordError,
    ImageFile,
    Record,
    Unusable,
    check_nested,
    check_whole_characters,
    column_key,
    quoted,
    too_long,
)
from truetune.errors import InputError

# Not 007 or 1E5, which are more likely codes.
_NUMBER = re.compile(r"-?(?!0\d)\d{1,18}(\.\d{1,18})?([eE][+-]\d{1,2})?")
_MEASUREMENT = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_LARGEST_MEASUREMENT = 1e15  # Its square must fit in fp32.
_INDICATORS = {"0": False, "false": False, "1": True, "true": True}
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
    cells: Mapping[str, Any] | None = None  # of a task's own columns, or a table's others
    words: tuple[str, ...] = ()  # of tagged text, whose prompt joins them
    labels: tuple[str, ...] | None = None  # in place of a target: any number, or one for each word
    image: ImageFile | None = None  # whose name is the prompt
    rejected: "Example | None" = None  # the same prompt, with the answer that was not chosen

    @property
    def all_labels(self) -> tuple[str, ...]:
        return (self.target,) if self.labels is None else self.labels

    def with_labels_in(self, known: Collection[str]) -> "Example | None":
        """Of several labels, those not known become empty. A record that had only one is None."""
        if self.labels is None:
            return self if self.target in known else None
        return replace(self, labels=tuple(each if each in known else "" for each in self.labels))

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
    if column := columns.label_column:
        for label in filter(_MISSING_VALUE.fullmatch, example.all_labels):
            if label not in (*labels, *(record.classes or {}).get(column, ())):
                raise BadRecordError(
                    f'column "{column}" holds {quoted(label)}, which marks a missing value. Fill '
                    "it in, or list it in --labels if it is a class"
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
    if columns.other_columns is not None:
        try:
            cells = {name: _cell(record, name).strip() for name in columns.other_columns}
        except BadRecordError as fault:
            raise BadRecordError(f"{fault}, or leave it out with --columns") from None
        label = label_of(_filled(record, columns.label_column)) if columns.label_column else ""
        return Example(_filled(record, columns.text_column), label, record.place, cells=cells)
    if columns.chosen_column:
        return _preference(record, columns)
    if columns.messages_column:
        return _conversation(record, columns.messages_column, columns.completion_column)
    if columns.target_column:
        prompt = _prompt(record, columns.prompt_column, columns.context_column)
        return Example(prompt, _filled(record, columns.target_column), record.place)
    if columns.kind == "text":
        return Example("", _filled(record, columns.text_column), record.place)
    example, column = (
        input_of(record, columns.text_column or "", columns.kind),
        columns.label_column,
    )
    if column is None:
        return replace(example, labels=_indicated(record, columns.label_columns))
    if columns.kind == "tagged":
        return replace(example, labels=_tags(record, column, len(example.words)))
    if columns.kind == "multi_labelled":
        return replace(example, labels=_labels(record, column))
    if columns.kind == "scored":
        return replace(example, target=_measurement(record, column))
    if columns.kind == "labelled" and isinstance(record.fields.get(column), list):
        raise BadRecordError(
            f'column "{column}" holds a list. Make it a string, or pass --task multi_label'
        )
    return Example(
        example.prompt, label_of(_filled(record, column)), record.place, image=example.image
    )


def _prompt(record: Record, column: str | None, context_column: str | None) -> str:
    prompt, context = _filled(record, column), _cell(record, context_column)
    return f"{prompt}\n\n{context}" if context.strip() else prompt


def unlabelled_example_of(record: Record, column: str, context: str | None, kind: Kind) -> Example:
    """What any model is given of a record. A conversation loses an answer that it ends with."""
    if kind in LABEL_KINDS:
        return input_of(record, column, kind)
    if kind != "chat" or not (column == "messages" or holds_turns(record.fields.get(column))):
        return Example(_prompt(record, column, context), "", record.place)
    turns = _turns(record, column)
    turns = turns[:-1] if turns and turns[-1].role == "assistant" else turns
    if not any(turn.role != "system" for turn in turns):
        raise BadRecordError('there is no turn to answer. Add one with the role "user"')
    return _with_template_options(record, turns, len(turns))


def input_of(record: Record, column: str, kind: Kind) -> Example:
    """What a model that predicts labels is given of a record. No label is read."""
    cell = record.fields.get(column)
    if kind == "images":
        if not isinstance(cell, ImageFile):
            name = _filled(record, column).strip()
            cell = ImageFile(name, record.folder / Path(name))
        return Example(cell.name.encode(errors="replace").decode(), "", record.place, image=cell)
    if kind == "tagged":
        if not (words := items_of(_text_or_list(record, column), column, WORD_SEPARATOR)):
            raise BadRecordError(f'column "{column}" is empty. Fill it in')
        return Example(" ".join(words), "", record.place, words=words)
    if isinstance(cell, list):
        raise BadRecordError(
            f'column "{column}" holds a list. Make it a string, or pass --task token_classification'
        )
    return Example(_filled(record, column), "", record.place)


def _tags(record: Record, column: str, words: int) -> tuple[str, ...]:
    tags = tuple(map(label_of, items_of(_text_or_list(record, column), column, WORD_SEPARATOR)))
    if len(tags) != words:
        raise BadRecordError(
            f'column "{column}" holds {len(tags):,} tags for {words:,} words. Give each word one'
        )
    if not all(tags):
        raise BadRecordError(f'column "{column}" holds an empty tag. Fill it in')
    return tags


def _labels(record: Record, column: str) -> tuple[str, ...]:
    cell = record.fields.get(column)
    cell = cell if isinstance(cell, list) else _cell(record, column)
    labels = tuple(filter(None, map(label_of, items_of(cell, column, LABEL_SEPARATOR))))
    if len(set(labels)) < len(labels):  # A 0 or 1 for each class would be read as two classes.
        raise BadRecordError(
            f'column "{column}" names a label twice. List the names of the labels that the record '
            "has, or give each label a column of 0 or 1 and name those with --label_columns"
        )
    return labels


def _indicated(record: Record, columns: tuple[str, ...]) -> tuple[str, ...]:
    cells = {name: label_of(_filled(record, column_key(name))).lower() for name in columns}
    for name, cell in cells.items():
        if cell not in _INDICATORS:
            raise BadRecordError(f'column "{name}" holds {quoted(cell)}. Make it 0 or 1')
    return tuple(name for name, cell in cells.items() if _INDICATORS[cell])


def _measurement(record: Record, column: str) -> str:
    cell = _filled(record, column).strip()
    if not _MEASUREMENT.fullmatch(cell):
        raise BadRecordError(
            f'column "{column}" holds {quoted(cell)}, which is no number. Write one such as -3.5'
        )
    if abs(float(cell)) > _LARGEST_MEASUREMENT:
        raise BadRecordError(f'column "{column}" holds {quoted(cell)}. Give it in a larger unit')
    return cell


def label_of(cell: str) -> str:
    """Gives a whole number one spelling, since spreadsheets also save 1 as 1.0 or 1E+00."""
    label = unicodedata.normalize("NFC", cell.strip())
    if _NUMBER.fullmatch(label) and (number := Decimal(label)) == int(number):
        return str(int(number))
    return label


def _turns(record: Record, column: str) -> tuple[Turn, ...]:
    return _with_system_turn(record, turns_of(record.fields.get(column), column))


def _with_system_turn(record: Record, turns: tuple[Turn, ...]) -> tuple[Turn, ...]:
    system = _cell(record, "system")  # ShareGPT keeps it beside the turns
    if system.strip() and not any(turn.role == "system" for turn in turns):
        turns = (Turn("system", system), *turns)
    return turns


def _conversation(record: Record, column: str, completion: str | None) -> Example:
    fields, turns = record.fields, _turns(record, column)
    given = max((n for n, turn in enumerate(turns) if turn.role == "assistant"), default=0)
    if completion:
        given, turns = len(turns), tuple(turn._replace(weight=0) for turn in turns)
        turns += turns_of(fields.get(completion), completion)
    if not any(turn.is_supervised for turn in turns):
        raise BadRecordError('no turn has the role "assistant" and something to learn. Add one')
    return _with_template_options(record, turns, given)


def _preference(record: Record, columns: Columns) -> Example:
    names = columns.chosen_column or "", columns.rejected_column or ""
    if columns.are_turns:
        chosen, rejected = _answered(record, columns, names)
    elif columns.prompt_column:
        prompt = _prompt(record, columns.prompt_column, columns.context_column)
        chosen, rejected = (Example(prompt, _filled(record, name), record.place) for name in names)
    else:
        raise BadRecordError('the answers are text, and have no "prompt". Pass --prompt_column')
    return replace(chosen, rejected=rejected)


def _answered(record: Record, columns: Columns, names: tuple[str, str]) -> list[Example]:
    """Answers may be whole conversations. The turns that they share are then the prompt."""

    def turns_in(column: str, role: str, context: str | None = None) -> tuple[Turn, ...]:
        cell = record.fields.get(column)
        return (
            turns_of(cell, column)
            if holds_turns(cell)
            else (Turn(role, _prompt(record, column, context)),)
        )

    first, second = answers = [turns_in(name, "assistant") for name in names]
    if first[0].role == second[0].role == "assistant":
        prompt = columns.prompt_column
        given = turns_in(prompt, "user", columns.context_column) if prompt else ()
    else:
        shared = common_prefix_length(first[:-1], second[:-1])
        given, answers = first[:shared], [each[shared:] for each in answers]
    if not given:
        raise BadRecordError("the two answers have no prompt in common. Give them one")
    for name, answer in zip(names, answers, strict=True):
        if not any(turn.is_supervised for turn in answer):
            raise BadRecordError(f'column "{name}" has no turn with the role "assistant". Add one')
    given = tuple(turn._replace(weight=0) for turn in _with_system_turn(record, given))
    return [_with_template_options(record, given + answer, len(given)) for answer in answers]


def _with_template_options(record: Record, turns: tuple[Turn, ...], given: int) -> Example:
    fields = record.fields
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
    if isinstance(value, ImageFile):
        raise BadRecordError(f'column "{column}" holds an image. Choose a model that reads images')
    if isinstance(value, list | dict):
        what = "a list" if isinstance(value, list) else "an object"
        raise BadRecordError(f'column "{column}" holds {what}. Make it a string')
    return str(value).lower()  # numbers and true/false, as JSON spells them
