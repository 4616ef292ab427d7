"""Finds the classes that labelled records hold, and puts them in order."""

import math
from collections.abc import Collection, Iterable

from truetune.data.reading.examples import Examples
from truetune.data.reading.records import quoted
from truetune.errors import InputError

_FEW_CLASSES, _MOST_NUMBERED_CLASSES, _FEW_RECORDS_IN_A_CLASS = 20, 200, 4


def label_names(examples: Examples) -> list[str]:
    """The distinct labels: in numeric order if all are numbers, else in alphabetical order.

    They are read from the data, so a private run must treat them as public, and say so. Classes
    that the file declares keep its order.
    """
    if examples.classes:
        return list(examples.classes)
    spellings: dict[str, str] = {}
    for label, place in examples.label_places.items():
        first = spellings.setdefault(label.casefold(), label)
        if first != label:
            raise InputError(
                f"{place}: the label {quoted(label)} is spelled {quoted(first)} earlier. "
                "Use one spelling."
            )
    names = in_label_order(spellings.values())
    if not names:
        raise InputError(f"{examples.source}: no record has a label. Check --label_column.")
    if len(names) < 2:
        raise InputError(
            f"{examples.source}: every record has the label {quoted(names[0])}. "
            "A classifier needs at least two; check --label_column."
        )
    return names


def require_classes(labels: Collection[str], records: int, source: str) -> None:
    """Refuses a label column that plainly holds measurements or lists. It never changes a task."""
    lists = [label for label in labels if label.startswith(('["', "['", "[]")) and label[-1] == "]"]
    if lists:
        raise InputError(
            f"{source}: the labels look like lists, such as {quoted(lists[0])}. Pass --task "
            "multi_label, or name them with --labels if each is one class."
        )
    pointed = (label.replace(",", ".") for label in labels)
    numbers = sorted(float(label) for label in pointed if _is_number(label))
    if 2 * len(numbers) <= len(labels):
        return
    if fractions := [number for number in numbers if not number.is_integer()]:
        sign = f"numbers such as {fractions[0]:g}"
    elif len(numbers) > _FEW_CLASSES and not _number_classes(numbers, records):
        sign = f"{len(numbers):,} different numbers from {numbers[0]:g} to {numbers[-1]:g}"
    else:
        return
    raise InputError(
        f"{source}: the labels look like measurements, as they are {sign}. To predict a number for "
        "a text, pass --task regression. If they are classes, name them with --labels."
    )


def _number_classes(numbers: list[float], records: int) -> bool:
    """Classes are counted from 0 or 1 with few gaps, and each has several records."""
    are_counted = numbers[0] in (-1, 0, 1) and numbers[-1] < 1.25 * len(numbers)
    most = min(_MOST_NUMBERED_CLASSES, records / _FEW_RECORDS_IN_A_CLASS)
    return are_counted and len(numbers) <= most


def in_label_order(names: Iterable[str]) -> list[str]:
    """Sorts labels in numeric order if all are numbers, and otherwise in alphabetical order."""
    ordered = sorted(names, key=lambda name: (name.casefold(), name))
    return sorted(ordered, key=float) if all(map(_is_number, ordered)) else ordered


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
