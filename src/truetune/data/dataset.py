"""Checks a source's records once and tokenises them once, in memory or through the cache."""

import io
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any

from truetune.data.cache import (
    Build,
    Cache,
    Entry,
    Write,
    class_digests,
    content_digests,
    key_of,
    stamps,
    tokenizer_digests,
)
from truetune.data.reading.columns import Columns
from truetune.data.reading.examples import Example, Examples
from truetune.data.reading.scan import DatasetStats, examples_in, scan_dataset
from truetune.data.reading.sources import DataFiles
from truetune.data.tokenization.chat_template import give_template
from truetune.data.tokenization.token_store import TokenStore, write_examples
from truetune.data.tokenization.tokenize import DropCounts, Encoding, tokenize
from truetune.errors import InputError

if TYPE_CHECKING:
    from truetune.tasks.base import Task


@dataclass(frozen=True)
class Split:
    """Selects a part of the records."""

    held_out: bool = False  # the side of --eval_fraction
    most: int | None = None  # evenly spaced, since the first of a sorted file are a poor sample
    leaves_out_other_labels: bool = False


class TokenizedDataset:
    def __init__(
        self,
        found: DataFiles,
        flags: Columns,
        skip_bad_records: bool,
        fraction: float | None,
        cache: Cache | None,
    ) -> None:
        """Raises InputError for any fault in the files. With a cache hit, they are only hashed."""
        self.found, self.cache, self._fraction = found, cache, fraction
        self.cache_fault: str | None = None  # why the cache was given up
        self._stamps = stamps(found.files)
        digests = content_digests(found.files) if cache else None
        self._key = digests, found.source, flags, skip_bad_records, fraction

        def build(_: Write) -> dict[str, Any]:
            return asdict(scan_dataset(found, flags, skip_bad_records, fraction))

        facts = self._entry(lambda: key_of("stats", self._key), build).facts
        named = facts["columns"]  # JSON holds its tuples as lists.
        named |= {role: tuple(names) for role, names in named.items() if isinstance(names, list)}
        self.stats = DatasetStats(**{**facts, "columns": Columns(**named)})
        self.examples: Examples = examples_in(found, flags, self.stats, skip_bad_records)

    def tokens(
        self, part: Split, task: "Task", encoding: Encoding
    ) -> tuple[TokenStore, DropCounts]:
        tokenizer, labels = encoding.tokenizer, encoding.labels
        if self.examples.kind in ("chat", "chat_preferences"):
            give_template(tokenizer)  # The saved model needs it after a cache hit too.

        def key() -> str:
            digests = tokenizer_digests(tokenizer), class_digests(task)
            how = task.name, encoding.max_length, labels
            return key_of("tokens", self._key, part, digests, how)

        def build(write: Write) -> dict[str, Any]:
            chosen, counts = self.chosen(part), DropCounts()
            if part.leaves_out_other_labels and labels is not None:
                chosen = _with_labels(chosen, labels, counts, self.found.name)
            records = replace(self.examples, items=chosen)
            examples = tokenize(records, task, replace(encoding, counts=counts))
            return {"store": write_examples(examples, write), "counts": asdict(counts)}

        content, facts = self._entry(key, build)
        return TokenStore.within(content, facts["store"]), DropCounts(**facts["counts"])

    def chosen(self, part: Split) -> Iterator[Example]:
        examples, count = iter(self.examples.items), self.stats.count
        if fraction := self._fraction:
            examples = (each for each in examples if each.is_held_out(fraction) == part.held_out)
            count = self.stats.held_out if part.held_out else count - self.stats.held_out
        if part.most is None or part.most >= count:
            return examples
        wanted = {number * count // part.most for number in range(part.most)}
        return (each for number, each in enumerate(examples) if number in wanted)

    def _entry(self, key: Callable[[], str], build: Build) -> Entry:
        def checked(write: Write) -> dict[str, Any]:
            facts = build(write)
            if stamps(self.found.files) != self._stamps:  # New tokens must not get the old key.
                raise InputError(f"{self.found.name} changed while it was being read. Run again.")
            return facts

        if self.cache:
            try:
                return self.cache.entry(key(), checked)
            except OSError as error:
                self.cache_fault = f"{self.cache.folder} cannot be written ({error.strerror})"
                self.cache = None
        memory = io.BytesIO()
        facts = checked(memory.write)
        return Entry(memory.getvalue(), facts)


def _with_labels(
    examples: Iterator[Example], labels: Sequence[str], counts: DropCounts, source: str
) -> Iterator[Example]:
    known, is_empty = set(labels), True
    for example in examples:
        if (kept := example.with_labels_in(known)) is None:
            counts.other_labels += 1
            continue
        counts.ignored_labels += kept.labels != example.labels
        is_empty = is_empty and known.isdisjoint(kept.all_labels)
        yield kept
    if is_empty:
        raise InputError(f"{source}: no record has one of the model's labels. Check --labels.")
