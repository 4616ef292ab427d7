"""Takes records through a task's `encode`. An example depends on its own record alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import tee
from typing import TYPE_CHECKING, Any

from truetune.data.example import TokenizedExample
from truetune.data.reading.examples import Example, Examples
from truetune.data.reading.records import BadRecordError
from truetune.errors import InputError

if TYPE_CHECKING:
    from truetune.tasks.base import Task

_RECORDS_AT_A_TIME, _CHARACTERS_AT_A_TIME = 1000, 1 << 19


@dataclass
class DropCounts:
    """Counts the records that were left out or cut."""

    truncated: int = 0
    dropped: int = 0  # for having no target
    refused: int = 0  # by the task or the chat template, and skipped on request
    other_labels: int = 0  # left out on request, for a label that the model does not have
    ignored_labels: int = 0  # kept without such a label, as they have several
    rendered: int = 0  # plain texts that are a chat template's output; these stay whole


@dataclass(frozen=True)
class Encoding:
    """The public values that decide a record's example, and counts of what became of records."""

    tokenizer: Any  # or an `ImageEncoder`
    max_length: int
    labels: Sequence[str] | None = None  # the names of the classes, in the model's order
    counts: DropCounts = field(default_factory=DropCounts)


def tokenize(records: Examples, task: "Task", encoding: Encoding) -> Iterator[TokenizedExample]:
    """Yields the examples that keep a target. The counts are complete once all are taken."""
    task.require_kind(records, f"the task ({task.title})")
    counts, is_empty = encoding.counts, True
    to_encode, originals = tee(records.items)
    encoded = task.encode(replace(records, items=to_encode), encoding)
    for example, record in zip(encoded, originals, strict=True):
        if example is None:
            counts.dropped += 1
            continue
        is_empty = False
        counts.truncated += example.truncated
        yield replace(example, user=record.user) if record.user else example
    counts.dropped -= counts.refused
    if is_empty:
        raise InputError(
            f"{records.source}: no record keeps a target, as this tokenizer makes no tokens of "
            "their text. Check the columns, and that the tokenizer suits the language."
        )


def chunks(records: Iterable[Example]) -> Iterator[list[Example]]:
    """Groups records for a tokenizer, which is quicker on many texts at once."""
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += len(record.prompt) + len(record.target)
        if len(chunk) == _RECORDS_AT_A_TIME or size > _CHARACTERS_AT_A_TIME:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def encode_each(
    records: Examples, encode: Callable[[Example], TokenizedExample | None], counts: DropCounts
) -> Iterator[TokenizedExample | None]:
    """A record for which `encode` raises BadRecordError is named, or skipped on request."""
    first_fault, is_empty = None, True
    for record in records.items:
        try:
            yield encode(record)
            is_empty = False
        except BadRecordError as fault:
            if not records.skips_bad_records:
                raise InputError(f"{record.place}: {fault}, or pass --skip_bad_records.") from None
            first_fault = first_fault or f"{record.place}: {fault}."
            counts.refused += 1
            yield None
    if is_empty and first_fault:
        raise InputError(f"No record is usable. The first is {first_fault}")
