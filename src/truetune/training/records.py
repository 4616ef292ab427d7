"""From the user's files to feeds of tokens, saying what was skipped, cut or read from the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from transformers import PreTrainedConfig

from truetune.data.columns import Columns, Examples, Kind, read_examples
from truetune.data.store import Items
from truetune.data.tokens import label_names, tokenize
from truetune.errors import InputError
from truetune.models.setup import Blueprint
from truetune.models.tasks import is_classifier
from truetune.settings.data import DataSettings
from truetune.training import defaults

Say = Callable[[str], None]

LABELS_NOTE = (
    "The set of labels was read from the training data and is released with the model. "
    "Epsilon does not cover it; give --labels to keep it independent of the data."
)


@dataclass(frozen=True)
class Records:
    train: Examples
    held_out: Examples | None

    @classmethod
    def read(cls, data: DataSettings) -> "Records":
        """The held-out file is read by the same columns as the training file."""
        named = Columns(data.prompt_column, data.target_column, data.text_column, data.label_column)
        train = read_examples(data.data_path, named, data.skip_bad_records)
        if data.labels and train.kind != "labelled":
            raise InputError(
                "--labels is for classifiers, and these records have no label column. "
                "Add --label_column, or remove it."
            )
        if data.eval_data_path is None:
            return cls(train, None)
        held_out = read_examples(data.eval_data_path, train.columns, data.skip_bad_records)
        return cls(train, _evenly_spaced(held_out, data.max_eval_samples))

    @property
    def kind(self) -> Kind:
        return self.train.kind

    @property
    def columns(self) -> Columns:
        return self.train.columns

    def labels(self, config: PreTrainedConfig) -> tuple[str, ...]:
        return labels_from_data(self.train, config)

    def tokens(
        self, blueprint: Blueprint, max_length: int, labels: Sequence[str] | None, say: Say
    ) -> tuple[Items, Items | None]:
        """To train on, and held out."""
        how = blueprint, max_length, labels, say
        train = tokens_of(self.train, *how)
        return train, tokens_of(self.held_out, *how) if self.held_out else None


def _evenly_spaced(examples: Examples, most: int | None) -> Examples:
    """Files are often sorted, so their first records would be a poor sample."""
    count = len(examples.items)
    if most is None or most >= count:
        return examples
    return replace(examples, items=[examples.items[i * count // most] for i in range(most)])


def labels_from_data(examples: Examples, config: PreTrainedConfig) -> tuple[str, ...]:
    """A model that already classifies into these labels keeps them, in its own order."""
    found = label_names(examples)
    if is_classifier(config) and config.id2label:
        known = tuple(str(label) for _, label in sorted(config.id2label.items()))
        if set(found) <= set(known):
            return known
    return tuple(found)


def choose_max_length(asked: int | None, limit: int | None, usual: int, say: Say) -> int:
    """`limit` is what the model has positions for, and `usual` what its tokenizer suggests."""
    wanted = asked or min(defaults.MAX_LENGTH, usual)
    if limit is None or wanted <= limit:
        return wanted
    if asked:
        say(f"--max_length {asked} is more than the model has positions for; using {limit}.")
    return limit


def tokens_of(
    examples: Examples,
    blueprint: Blueprint,
    max_length: int,
    labels: Sequence[str] | None,
    say: Say,
) -> Items:
    tokenized = tokenize(examples, blueprint.tokenizer, blueprint.task, max_length, labels)
    losses = {
        "skipped as broken": examples.skipped,
        "left out for having no target": tokenized.dropped,
        f"cut to {max_length} tokens": tokenized.truncated,
    }
    counts = "".join(f", {count:,} {what}" for what, count in losses.items() if count)
    say(f"{examples.source}: {len(tokenized.items):,} records{counts}.")
    return Items.of(tokenized.items)
