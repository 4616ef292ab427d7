"""Which records and metrics are asked for. Faults here are found before a model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TypeVar

from truetune.data.reading.columns import Columns
from truetune.data.reading.examples import Example, Examples
from truetune.data.reading.scan import read_examples
from truetune.data.reading.sources import Source
from truetune.errors import InputError
from truetune.settings.evaluate import EvaluateSettings

T = TypeVar("T")

KIND_NAMES = {
    "text": "plain text",
    "chat": "conversations",
    "pairs": "pairs",
    "labelled": "labelled text",
}
_SUITED = {
    "text": ("loss", "perplexity"),
    "chat": ("loss", "perplexity"),
    "pairs": ("loss", "perplexity", "bleu", "rouge"),
    "labelled": ("loss", "accuracy", "f1", "auc"),
}
_MODULES = {"f1": "sklearn", "auc": "sklearn", "bleu": "sacrebleu", "rouge": "rouge_score"}
_PACKAGES = {"sklearn": "scikit-learn", "sacrebleu": "sacrebleu", "rouge_score": "rouge-score"}


@dataclass(frozen=True)
class Request:
    settings: EvaluateSettings
    examples: Examples  # the whole file, with its items in a list
    metrics: Sequence[str]
    skipped: int

    @classmethod
    def read(cls, settings: EvaluateSettings) -> "Request":
        columns = Columns(
            prompt_column=settings.prompt_column,
            target_column=settings.target_column,
            text_column=settings.text_column,
            label_column=settings.label_column,
        )
        source = Source(
            settings.data_path,
            held_out=True,
            encoding=settings.encoding,
            labels=settings.labels or (),
        )
        found = read_examples(source, columns, settings.skip_bad_records)
        examples = replace(found, items=list(found.items))
        if settings.labels and examples.kind != "labelled":
            raise InputError(
                "--labels is for classifiers, and these records have no label column. "
                "Add --label_column, or remove it."
            )
        return cls(settings, examples, _metrics(settings.metrics, examples), found.skipped)

    def wants(self, *metrics: str) -> bool:
        return any(name in self.metrics for name in metrics)

    @property
    def generates(self) -> bool:
        needs_answers = self.wants("bleu", "rouge") or self.settings.predictions_file is not None
        return self.examples.kind == "pairs" and needs_answers

    def records(self) -> list[Example]:
        return _evenly_spaced(list(self.examples.items), self.settings.max_eval_samples)

    def records_by_prompt(self) -> list[list[Example]]:
        """A prompt that is sampled keeps all its references, wherever in the file they are."""
        groups: dict[str, list[Example]] = {}
        for example in self.examples.items:
            groups.setdefault(example.prompt, []).append(example)
        return _evenly_spaced(list(groups.values()), self.settings.max_eval_samples)


def _metrics(asked: Sequence[str] | None, examples: Examples) -> Sequence[str]:
    suited = _SUITED[examples.kind]
    for name in asked or ():
        if name not in suited:
            raise InputError(
                f"--metrics {name} does not suit {examples.source}, which holds "
                f"{KIND_NAMES[examples.kind]}. Choose from: {', '.join(suited)}."
            )
    chosen = [name for name in suited if asked is None or name in asked]
    absent = [name for name in suited if name in _MODULES and not find_spec(_MODULES[name])]
    if missing := [name for name in chosen if name in absent]:
        others = " ".join(name for name in suited if name not in absent)
        packages = " ".join(dict.fromkeys(_PACKAGES[_MODULES[name]] for name in missing))
        raise InputError(
            f"For {' and '.join(missing)}, run: pip install {packages}. Or pass --metrics {others}."
        )
    return chosen


def _evenly_spaced(units: list[T], most: int | None) -> list[T]:
    """Files are often sorted, so their first records would be a poor sample."""
    count = min(len(units), most or len(units))
    return [units[index * len(units) // count] for index in range(count)]
