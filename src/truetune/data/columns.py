"""From records to examples: which columns hold the text, and whether each record fills them."""

import difflib
import math
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from decimal import Decimal
from typing import Any, Literal

from truetune.data.conversations import Turn, turns_of
from truetune.data.files import read_records
from truetune.data.records import BadRecordError, Record, column_key, quoted
from truetune.errors import InputError

Kind = Literal["text", "pairs", "labelled", "chat"]

# Each role has tiers of usual names. The first tier with a match decides; two in it are ambiguous.
_Tiers = Sequence[Sequence[str]]
_PROMPTS: _Tiers = (
    ("prompt", "instruction", "question", "query"),
    ("input", "input_text", "source_text", "article", "document", "dialogue", "src"),
    ("source", "text"),
)
_TARGETS: _Tiers = (
    ("completion", "response", "output", "answer", "target", "target_text", "output_text", "tgt"),
    ("summary", "highlights"),
)
_CONTEXTS: _Tiers = (("input", "context"),)
_TEXTS: _Tiers = (("text",), ("sentence", "content", "review", "document"))
_LABELS: _Tiers = (("label", "labels"), ("class", "sentiment"))
_MESSAGES = "messages"
_USUAL_NAMES = {_MESSAGES} | {
    name
    for tiers in (_PROMPTS, _TARGETS, _CONTEXTS, _TEXTS, _LABELS)
    for tier in tiers
    for name in tier
}
_WAYS_TO_NAME = (
    "Pass --prompt_column and --target_column, or --text_column and --label_column, "
    "or --text_column alone for plain text."
)
# Not 007 or 1E5, which are more likely codes.
_NUMBER = re.compile(r"-?(?!0\d)\d{1,18}(\.\d{1,18})?([eE][+-]\d{1,2})?")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Columns:
    """The columns to read. Those left out are looked for under their usual names."""

    prompt_column: str | None = None
    target_column: str | None = None
    text_column: str | None = None
    label_column: str | None = None
    # The "input" of instruction/input/output. It follows the prompt, and may be empty or absent.
    context_column: str | None = None
    messages_column: str | None = None


@dataclass(frozen=True, slots=True)
class Example:
    """Plain text has no prompt; labelled text is the prompt, with its label as the target."""

    prompt: str
    target: str
    place: str
    turns: tuple[Turn, ...] = ()  # of a conversation, which has no prompt or target
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] | None = None


@dataclass(frozen=True)
class Examples:
    """A file's examples. Passing `columns` for another file reads that one the same way."""

    kind: Kind
    columns: Columns
    items: Sequence[Example]
    skipped: int = 0
    source: str = "the data"

    def __len__(self) -> int:
        return len(self.items)


def read_examples(
    path: str | os.PathLike[str], columns: Columns, skip_bad_records: bool = False
) -> Examples:
    """An example for each record. One with an unusable cell is an error, or skipped and counted."""
    named = [name for name in asdict(columns).values() if name is not None]
    records = read_records(path, expected=named or _USUAL_NAMES)
    present = list(dict.fromkeys(key for record in records for key in record.fields))
    columns = _Header(str(path), present).resolve(columns)
    items, first_fault = [], None
    for record in records:
        try:
            items.append(_example(record, columns))
        except BadRecordError as fault:
            if not skip_bad_records:
                raise InputError(f"{record.place}: {fault}, or pass --skip_bad_records.") from None
            first_fault = first_fault or f"{record.place}: {fault}."
    if not items:
        raise InputError(f"No record is usable. The first is {first_fault}")
    kind: Kind = (
        "pairs" if columns.target_column else "labelled" if columns.label_column else "text"
    )
    kind = "chat" if columns.messages_column else kind
    return Examples(kind, columns, items, len(records) - len(items), str(path))


@dataclass(frozen=True)
class _Header:
    """The columns that a file has, and the choice among them."""

    source: str
    present: Sequence[str]

    def resolve(self, flags: Columns) -> Columns:
        if flags.messages_column or (flags == Columns() and _MESSAGES in self.present):
            return Columns(messages_column=self._named(_MESSAGES, "the conversations"))
        prompt = self._named(flags.prompt_column, "--prompt_column")
        target = self._named(flags.target_column, "--target_column")
        text = self._named(flags.text_column, "--text_column")
        label = self._named(flags.label_column, "--label_column")
        if (prompt or target) and (text or label):
            raise InputError(f"The column flags describe two kinds of data. {_WAYS_TO_NAME}")
        if (prompt and prompt == target) or (text and text == label):
            raise InputError(
                f"{self.source}: column {quoted(prompt or text or '')} is named as both what the "
                f"model reads and what it predicts. {_WAYS_TO_NAME}"
            )
        if prompt and target:
            context = flags.context_column and column_key(flags.context_column)
            return Columns(prompt, target, context_column=context)
        if prompt or target:
            return self._pairs(prompt, target)
        if label:
            text = text or self._required(_TEXTS, "--text_column", label)
        return Columns(text_column=text, label_column=label) if text else self._detect()

    def _detect(self) -> Columns:
        has_pairs = self._matches(_PROMPTS) and self._matches(_TARGETS)
        has_labels = self._matches(_TEXTS) and self._matches(_LABELS)
        # Beside "text", a "target" is as often a class as it is a text to write.
        unclear_target = self._matches(_PROMPTS) + self._matches(_TARGETS) == ["text", "target"]
        if (has_pairs and has_labels) or unclear_target:
            raise self._error("the columns could be pairs or labelled text", _WAYS_TO_NAME)
        if has_pairs:
            return self._pairs(None, None)
        if not self._matches(_TEXTS):
            raise self._error("it is not clear which columns to train on", _WAYS_TO_NAME)
        return Columns(
            text_column=self._usual(_TEXTS, "--text_column"),
            label_column=self._usual(_LABELS, "--label_column"),
        )

    def _pairs(self, prompt: str | None, target: str | None) -> Columns:
        target = target or self._required(_TARGETS, "--target_column", prompt)
        if prompt:
            return Columns(prompt, target)
        prompt = self._required(_PROMPTS, "--prompt_column", target)
        context = self._usual(_CONTEXTS, "--prompt_column", prompt, target)
        return Columns(prompt, target, context_column=context)

    def _named(self, name: str | None, flag: str) -> str | None:
        if name is None:
            return None
        if (key := column_key(name)) in self.present:
            return key
        nearest = difflib.get_close_matches(key, self.present, n=1, cutoff=0)
        hint = f" The nearest is {quoted(nearest[0])}." if nearest else ""
        raise self._error(f"there is no column {quoted(name)}", f"Pass one as {flag}.{hint}")

    def _matches(self, tiers: _Tiers, *taken: str | None) -> list[str]:
        free = [name for name in self.present if name not in taken]
        found = ([name for name in tier if name in free] for tier in tiers)
        return next(filter(None, found), [])

    def _usual(self, tiers: _Tiers, flag: str, *taken: str | None) -> str | None:
        matches = self._matches(tiers, *taken)
        if len(matches) > 1:
            either = " or ".join(map(quoted, matches))
            raise self._error(f"either {either} could be meant", f"Choose with {flag}.")
        return matches[0] if matches else None

    def _required(self, tiers: _Tiers, flag: str, taken: str | None) -> str:
        if name := self._usual(tiers, flag, taken):
            return name
        raise self._error(f"no column has a usual name for {flag}", f"Pass one as {flag}.")

    def _error(self, cause: str, remedy: str) -> InputError:
        names = ", ".join(map(quoted, self.present[:30])) or "none"
        more = f" and {len(self.present) - 30} more" if len(self.present) > 30 else ""
        return InputError(f"{self.source}: {cause}. Its columns are {names}{more}. {remedy}")


def _example(record: Record, columns: Columns) -> Example:
    if columns.messages_column:
        return Example("", "", record.place, _turns(record.fields.get(columns.messages_column)))
    if columns.target_column:
        prompt = _filled(record, columns.prompt_column)
        if (context := _cell(record, columns.context_column)).strip():
            prompt = f"{prompt}\n\n{context}"
        return Example(prompt, _filled(record, columns.target_column), record.place)
    text = _filled(record, columns.text_column)
    if not columns.label_column:
        return Example("", text, record.place)
    return Example(text, _label(_filled(record, columns.label_column)), record.place)


def _turns(messages: object) -> tuple[Turn, ...]:
    turns = turns_of(messages, _MESSAGES)
    if not any(turn.role == "assistant" and turn.content.strip() for turn in turns):
        raise BadRecordError('no turn has the role "assistant" and some content. Add one')
    if any(_SURROGATE.search(turn.role + turn.content) for turn in turns):
        raise BadRecordError("a turn holds half of a Unicode character. Remove it")
    return turns


def _label(cell: str) -> str:
    """One spelling for a whole number, which pandas and spreadsheets also save as 1.0 or 1E+00."""
    label = unicodedata.normalize("NFC", cell.strip())
    if _NUMBER.fullmatch(label) and (number := Decimal(label)) == int(number):
        return str(int(number))
    return label


def _filled(record: Record, column: str | None) -> str:
    text = _cell(record, column)
    if not text.strip():
        state = "empty" if column in record.fields else "missing"
        raise BadRecordError(f'column "{column}" is {state}. Fill it in')
    return text


def _cell(record: Record, column: str | None) -> str:
    value = record.fields.get(column) if column else None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict):
        what = "a list" if isinstance(value, list) else "an object"
        raise BadRecordError(f'column "{column}" holds {what}. Make it a string')
    if not isinstance(value, str):
        return str(value).lower()  # numbers and true/false, as JSON spells them
    if _SURROGATE.search(value):
        raise BadRecordError(f'column "{column}" holds half of a Unicode character. Remove it')
    return value
