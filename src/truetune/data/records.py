"""What every file format is read into, and the limits that they share."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from truetune.errors import InputError

MAX_RECORD_CHARACTERS = 4_000_000
MAX_NESTING = 32


@dataclass(frozen=True, slots=True)
class Record:
    """One row or object. `fields` is keyed by `column_key`; `place` is for messages."""

    fields: dict[str, Any]
    place: str


@functools.lru_cache(maxsize=1024)
def column_key(name: str) -> str:
    """The spelling under which "Input Text", " input-text" and "input_text" are one column."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def check_distinct(names: Iterable[str], place: str) -> None:
    """Refuses two columns of one name, since either could be the one that is meant."""
    seen = set()
    for key in filter(None, map(column_key, names)):
        if key in seen:
            raise InputError(f"{place}: two columns are named {quoted(key)}. Rename one of them.")
        seen.add(key)


def too_long(place: str) -> InputError:
    return InputError(
        f"{place}: this record is longer than {MAX_RECORD_CHARACTERS:,} characters. "
        "Split it, or close a quote that was left open."
    )


def quoted(text: str) -> str:
    """A user's text for a message: short, on one line, and free of terminal control codes."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:60])
    return f'"{shown}{"..." if len(text) > 60 else ""}"'
