"""Reads the records and checks the metrics that are asked for, before any weights are loaded."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TypeVar

from truetune.data.reading.columns import Kind
from truetune.data.reading.examples import Example, Examples
from truetune.data.reading.scan import read_examples
from truetune.data.reading.sources import Source
from truetune.errors import InputError
from truetune.models.for_inference import task_of_stored
from truetune.models.stored_model import StoredModel
from truetune.settings.evaluate import EvaluateSettings
from truetune.tasks.base import Scores, Task, kind_name
from truetune.tasks.class_scores import ClassScores
from truetune.tasks.registry import (
    all_tasks,
    asked_task,
    implied_label_kind,
    named_columns,
    tasks_that_read,
)

T = TypeVar("T")

_MODULES = {"bleu": "sacrebleu", "rouge": "rouge_score"}
_PACKAGES = {"sacrebleu": "sacrebleu", "rouge_score": "rouge-score"}


@dataclass(frozen=True)
class Request:
    settings: EvaluateSettings
    examples: Examples  # the whole file, with its items in a list
    metrics: Sequence[str]
    stored: StoredModel

    @classmethod
    def read(cls, settings: EvaluateSettings) -> "Request":
        offered = _metrics_of((task, kind) for task in all_tasks().values() for kind in task.kinds)
        for name in settings.metrics or ():
            if name not in offered:
                raise InputError(
                    f'--metrics cannot be "{name}". Choose from: {", ".join(offered)}.'
                )
        name = settings.model_name_or_path
        stored = StoredModel.read(name, settings.revision, settings.trust_remote_code)
        task = task_of_stored(stored)
        if settings.task is not None:
            asked = asked_task(settings.task)
            if asked is not task and not (asked.is_causal and task.is_causal):
                raise InputError(f"{name} is a model for {task.title}. Remove --task.")
            task = asked
        kind = task.kinds[0] if settings.task else implied_label_kind(stored.config, task)
        columns = named_columns(settings, kind)
        table = stored.task_info and stored.task_info.table
        if table and "table" in task.kinds and not (columns.prompt_column or columns.target_column):
            text, label = settings.text_column or table.text, settings.label_column or table.label
            columns = replace(table.columns, text_column=text, label_column=label)
        source = Source(
            settings.data_path,
            held_out=True,
            encoding=settings.encoding,
            labels=settings.labels or (),
            holds_images=task.reads_images,
        )
        found = read_examples(source, columns, settings.skip_bad_records)
        examples = replace(found, items=list(found.items))
        return cls(settings, examples, _metrics(settings.metrics, examples), stored)

    def wants(self, *metrics: str) -> bool:
        return any(name in self.metrics for name in metrics)

    def wanted(self, scores: Mapping[str, float]) -> dict[str, float]:
        return {name: score for name, score in scores.items() if self.wants(name)}

    def wanted_classes(self, scores: ClassScores) -> Scores:
        return {"classes": scores} if self.wants("f1", "f1_macro", "precision", "recall") else {}

    @property
    def generates(self) -> bool:
        needs_answers = self.wants("bleu", "rouge") or self.settings.predictions_file is not None
        return self.examples.kind == "pairs" and needs_answers

    def records(self) -> list[Example]:
        return self.sample(list(self.examples.items))

    def records_by_prompt(self) -> list[list[Example]]:
        """A prompt that is sampled keeps all its references, wherever in the file they are."""
        groups: dict[str, list[Example]] = {}
        for example in self.examples.items:
            groups.setdefault(example.prompt, []).append(example)
        return self.sample(list(groups.values()))

    def sample(self, units: list[T]) -> list[T]:
        """Takes --max_eval_samples evenly, as the first of a sorted file would be a poor sample."""
        count = min(len(units), self.settings.max_eval_samples or len(units))
        return [units[index * len(units) // count] for index in range(count)]


def _metrics_of(readers: Iterable[tuple[Task, Kind]]) -> list[str]:
    return list(dict.fromkeys(name for task, kind in readers for name in task.metrics(kind)))


def _metrics(asked: Sequence[str] | None, examples: Examples) -> Sequence[str]:
    suited = _metrics_of((task, examples.kind) for task in tasks_that_read(examples.kind))
    for name in asked or ():
        if name not in suited:
            raise InputError(
                f"--metrics {name} does not suit {examples.source}, which holds "
                f"{kind_name(examples.kind)}. Choose from: {', '.join(suited)}."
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
