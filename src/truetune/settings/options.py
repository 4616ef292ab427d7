"""How an option is declared and read. One dataclass field holds its type, help and limits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from truetune.errors import InputError


@dataclass(frozen=True)
class Limit:
    wording: str
    allows: Callable[[float], bool]


class _Auto(int):
    """As a number it is 0, which reads as "not given" wherever a size is worked out."""

    def __repr__(self) -> str:
        return "auto"


AUTO = _Auto()
REQUIRED = MISSING
POSITIVE_OR_AUTO = Limit("above 0, or auto", lambda value: value > 0 or value is AUTO)
POSITIVE = Limit("above 0", lambda value: value > 0)
NOT_NEGATIVE = Limit("0 or more", lambda value: value >= 0)
TWO_OR_MORE = Limit("2 or more", lambda value: value >= 2)
BELOW_ONE = Limit("at least 0 and below 1", lambda value: 0 <= value < 1)
UP_TO_ONE = Limit("from 0 to 1", lambda value: 0 <= value <= 1)
PROBABILITY = Limit("above 0 and below 1", lambda value: 0 < value < 1)
RATE = Limit("above 0 and at most 1", lambda value: 0 < value <= 1)
SEED = Limit("from 0 to 2^63 - 1", lambda value: 0 <= value < 2**63)

_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
_EXPECTED = {bool: "True or False", int: "a whole number", float: "a number", Path: "a path"}


def option(help: str, default: Any = None, **details: Any) -> Any:
    """Declares a field that is also a flag, with any further `details` of `Option`."""
    return field(default=default, metadata={"help": help, **details})


@dataclass(frozen=True)
class Option:
    """What the parser, the help and the docs need to know about one field."""

    name: str
    kind: type  # bool, int, float, str, Path, or tuple for a list of words
    choices: tuple[str, ...]
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    limit: Limit | None = None
    bare: str | None = None  # what the flag means when no value follows it

    @property
    def required(self) -> bool:
        return self.default is REQUIRED

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def full_help(self) -> str:
        """The help, with the choices and any fixed default."""
        parts = [self.help]
        if self.choices:
            parts.append(f"One of: {', '.join(self.choices)}.")
        if self.required:
            parts.append("Required.")
        elif self.default is not None and self.default is not False:
            default = " ".join(self.default) if self.kind is tuple else self.default
            parts.append(f"Default: {default}.")
        return " ".join(parts)

    def parse(self, words: Sequence[str], where: str) -> Any:
        """Converts the words of a flag or a YAML key, which `where` names in a refusal."""
        if not words and self.bare:
            words = [self.bare]
        if self.kind is tuple and len(words) > 1:  # a comma is then just a character
            return tuple(words)
        if len(words) != 1:
            raise InputError(f"{where} takes one value, not {len(words)}.")
        try:
            return self._convert(words[0])
        except ValueError:
            raise InputError(f'{where} needs {_EXPECTED[self.kind]}, not "{words[0]}".') from None

    def _convert(self, word: str) -> Any:
        if self.limit is POSITIVE_OR_AUTO and word.lower() == "auto":
            return AUTO
        if self.kind is tuple:
            return tuple(part.strip() for part in word.split(","))
        if self.kind is bool:
            if word.lower() not in _TRUE + _FALSE:
                raise ValueError(word)
            return word.lower() in _TRUE
        if self.kind is Path:
            if not word:
                raise ValueError("an empty path would mean the current folder")
            return Path(word).expanduser()
        return self.kind(word)

    def check(self, value: Any) -> None:
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"--{self.name} must be a finite number, not {value}.")
        if self.limit and not self.limit.allows(value):
            raise InputError(f"--{self.name} must be {self.limit.wording}, not {value}.")
        if self.choices and value not in self.choices:
            choices = ", ".join(self.choices)
            raise InputError(f'--{self.name} cannot be "{value}". Choose from: {choices}.')


@dataclass(frozen=True)
class Group:
    """Options that belong together. An instance is valid, however it was made.

    The first line of a subclass's docstring is its title in the help.
    """

    def __post_init__(self) -> None:
        for declared in options_of(type(self)):
            if (value := getattr(self, declared.name)) is not None:
                declared.check(value)
        self.check_together()

    def check_together(self) -> None:
        """Refuses values that are each valid but contradict one another."""


def title_of(group: type[Group]) -> str:
    return (group.__doc__ or "").splitlines()[0].rstrip(".")


def options_of(group: type[Group]) -> list[Option]:
    """Lists the group's options, the required ones first."""
    return [
        Option(each.name, *_kind_and_choices(each.type), each.default, **each.metadata)
        for each in sorted(fields(group), key=lambda each: each.default is not REQUIRED)
    ]


def _kind_and_choices(annotation: Any) -> tuple[type, tuple[str, ...]]:
    if NoneType in get_args(annotation):
        (annotation,) = (each for each in get_args(annotation) if each is not NoneType)
    if get_origin(annotation) is Literal:
        return str, get_args(annotation)
    return get_origin(annotation) or annotation, ()
