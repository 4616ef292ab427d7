"""Finds the classes that labelled records hold, and puts them in order."""

import math
from collections.abc import Iterable

from truetune.data.reading.examples import Examples
from truetune.data.reading.records import quoted
from truetune.errors import InputError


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
    if len(names) < 2:
        raise InputError(
            f"{examples.source}: every record has the label {quoted(names[0])}. "
            "A classifier needs at least two; check --label_column."
        )
    return names


def in_label_order(names: Iterable[str]) -> list[str]:
    """Sorts labels in numeric order if all are numbers, and otherwise in alphabetical order."""
    ordered = sorted(names, key=lambda name: (name.casefold(), name))
    return sorted(ordered, key=float) if all(map(_is_number, ordered)) else ordered


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
