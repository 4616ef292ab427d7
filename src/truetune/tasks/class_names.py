"""Matches the labels of records to the classes of a model."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedConfig

from truetune.data.reading.examples import Example
from truetune.data.reading.records import quoted
from truetune.errors import InputError

if TYPE_CHECKING:
    from truetune.evaluation.evaluator import Evaluator

Log = Callable[[str], None]

_MOST_NAMED = 20


class ClassNumbers:
    """Gives a record's label its number among the model's classes."""

    def __init__(self, labels: Sequence[str] | None) -> None:
        assert labels is not None
        self._labels, self._numbers = labels, {name: index for index, name in enumerate(labels)}

    def __call__(self, label: str, record: Example) -> int:
        if label not in self._numbers:
            raise InputError(
                f"{record.place}: the label {quoted(label)} is not one of "
                f"{', '.join(map(quoted, self._labels[:30]))}. Correct it, or remove the record."
            )
        return self._numbers[label]


def name_classes(config: PreTrainedConfig, labels: Sequence[str] | None, problem_type: Any) -> None:
    if labels is not None:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = problem_type


def names_for(evaluator: "Evaluator", may_lack_labels: bool = False) -> list[str]:
    """What the records that are scored call each of the model's classes."""
    request = evaluator.request
    return class_names(
        evaluator.saved.model.config,
        request.examples.label_places,
        request.settings.labels,
        request.settings.model_name_or_path,
        may_lack_labels or evaluator.was_trained_privately,
    )


def note_other_labels(records: Iterable[Example], known: Collection[str], log: Log) -> list[str]:
    """Returns the labels that the model lacks, of records that have several."""
    others = sorted({label for record in records for label in record.all_labels} - set(known))
    if others:
        log(
            f"The model does not have {listed_names(others)}, so these count as missed. A private "
            "run drops rare labels, unless it is trained with --labels."
        )
    return others


def class_names(
    config: PreTrainedConfig,
    places: Mapping[str, str],
    given: Sequence[str] | None,
    model: str,
    may_lack_labels: bool,
) -> list[str]:
    """What the records call each class, in the model's order. An order is never guessed.

    `places` says where each of the records' labels is first seen.
    """
    own = [str(name) for _, name in sorted((config.id2label or {}).items())]
    names = _checked(given, own) if given else _spelled(own, places)
    known = set(names)
    if len(known) < len(names):
        raise InputError(f"{model} gives two classes one name. Name each with --labels.")
    if may_lack_labels and not known.isdisjoint(places):
        return names
    for label, place in places.items():
        if label in known:
            continue
        if given:
            raise InputError(f'{place}: the label "{label}" is not among --labels. Correct either.')
        numbers = [str(index) for index in range(len(own))]
        example = f' (--labels {" ".join(numbers)}, if 0 means "{own[0]}")'
        is_numbered = places.keys() <= set(numbers) and len(own) <= _MOST_NAMED
        raise InputError(
            f'{place}: the label "{label}" is not one of the model\'s classes: '
            f"{listed_names(own)}. Say what the records call each class, in that order, with "
            f"--labels{example if is_numbered else ''}."
        )
    return names


def with_known_labels(records: Iterable[Example], names: Sequence[str], log: Log) -> list[Example]:
    known, kept, others = set(names), [], Counter[str]()
    for record in records:
        if record.target in known:
            kept.append(record)
        else:
            others[record.target] += 1
    if others:
        log(
            f"{others.total():,} of {len(kept) + others.total():,} records are left out for a "
            f"label that the model does not have: {listed_names(list(others))}. A private run "
            "drops rare labels, unless it is trained with --labels."
        )
    return kept


def _spelled(own: Sequence[str], labels: Iterable[str]) -> list[str]:
    """The records' spellings, where they differ only by case or by transformers' `LABEL_`."""
    spellings = defaultdict(set)
    for label in labels:
        spellings[label.casefold()].add(label)
    names, taken = [], set(own)
    for name in own:
        matches = spellings[name.casefold()] | spellings[name.removeprefix("LABEL_")]
        names.append(matches.pop() if len(matches) == 1 and taken.isdisjoint(matches) else name)
    return names


def _checked(given: Sequence[str], own: Sequence[str]) -> list[str]:
    if len(given) != len(own):
        raise InputError(
            f"--labels names {len(given)} classes, and the model has {len(own)}: "
            f"{listed_names(own)}. Give a name for each, even if no record has it."
        )
    folded = {name.casefold() for name in own}
    for name, theirs in zip(given, own, strict=True):
        if name.casefold() != theirs.casefold() and name.casefold() in folded:
            raise InputError(
                f'--labels gives the name "{name}" to another class than the model does. '
                f"Keep the model's order: {listed_names(own)}."
            )
    return list(given)


def listed_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(map(shlex.quote, names[:_MOST_NAMED])) + more
