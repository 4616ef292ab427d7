"""The record that every file format is read into, and the limits on its size."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from truetune.errors import InputError

MAX_RECORD_CHARACTERS = 4_000_000
MAX_NESTING = 32
MAX_IMAGE_BYTES = 1 << 28

# Data that is pasted from a chat or a Markdown page stands between two such lines.
CODE_FENCE = re.compile(r"```\w*(?:\n|\Z)")

_SURROGATE = re.compile("[\ud800-\udfff]")


class BadRecordError(Exception):
    """One record cannot be used, though the others may be. The message has no full stop."""


@dataclass(frozen=True, slots=True)
class Unusable:
    """A cell that has no text, such as Excel's #N/A. It is an error only in a column in use."""

    what: str
    remedy: str
    text: str | None = field(default=None, compare=False)  # as a spreadsheet shows it


class WrittenNumber(str):
    """A JSON number with a fraction or an exponent as it was written, so that 1.10 stays 1.10."""


@dataclass(frozen=True, slots=True)
class ArrowCell:
    """A cell as a record holds it, and where it lies with its own type."""

    value: Any
    column: Any
    row: int
    metadata: Any  # of the schema


@dataclass(frozen=True, slots=True)
class ImageFile:
    """An image that is not decoded yet."""

    name: str  # its path as the data gives it, which moving the data does not change
    path: Path
    content: bytes | None = field(default=None, repr=False)  # if it has no file of its own

    @property
    def shown(self) -> str:
        return "".join(char if char.isprintable() else "?" for char in str(self.path)[-300:])

    def read(self) -> bytes:
        if self.content is not None:
            return self.content
        try:
            if not self.path.is_file():
                raise BadRecordError(f"there is no image file {self.shown}. Correct the path")
            if self.path.stat().st_size > MAX_IMAGE_BYTES:
                raise BadRecordError(f"the image {self.shown} is over 256 MiB. Scale it down")
            return self.path.read_bytes()
        except OSError as error:
            cause = f"the image {self.shown} cannot be read ({error.strerror})"
            raise BadRecordError(f"{cause}. Make it readable") from None


@dataclass(frozen=True, slots=True)
class Record:
    """One row or object. `fields` is keyed by `column_key`; `place` is for messages."""

    fields: dict[str, Any]
    place: str
    classes: Mapping[str, tuple[str, ...]] | None = None  # by column, if the file declares them
    folder: Path = Path()  # from which the paths in its cells start
    as_written: Callable[[], Mapping[str, Any]] | None = field(
        default=None, compare=False, repr=False
    )

    def written(self) -> Mapping[str, Any]:
        """Every cell under its column's own name, for a copy of the record."""
        return self.as_written() if self.as_written else self.fields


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
    """Quotes a user's text for a message: short, on one line, and free of control codes."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:60])
    return f'"{shown}{"..." if len(text) > 60 else ""}"'


def check_nested(value: object, what: str) -> None:
    """Refuses a list or object that is too deep, too long, or not what JSON could hold."""
    size, level = 0, [value]
    for _ in range(MAX_NESTING + 1):
        below: list[object] = []
        for each in level:
            if isinstance(each, str):
                size += len(each)
                check_whole_characters(each, what)
            elif isinstance(each, dict):
                below += [*each, *each.values()]
            elif isinstance(each, list | tuple):
                below += each
            elif isinstance(each, Unusable):
                raise BadRecordError(f"{what} holds {each.what}. {each.remedy}")
            elif not (each is None or isinstance(each, int | float)):
                raise BadRecordError(f"{what} holds a {type(each).__name__}. Make it JSON")
        if size > MAX_RECORD_CHARACTERS:
            raise BadRecordError(f"{what} is over {MAX_RECORD_CHARACTERS:,} characters. Split it")
        if not (level := below):
            return
    raise BadRecordError(f"{what} is nested more than {MAX_NESTING} deep. Flatten it")


def check_whole_characters(text: str, what: str) -> None:
    if not text.isascii() and _SURROGATE.search(text):
        raise BadRecordError(f"{what} holds half of a Unicode character. Remove it")
