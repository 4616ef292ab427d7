"""How an option is declared: one dataclass field holds its type, help, spellings and limits."""

import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from types import NoneType, UnionType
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
POSITIVE_OR_AUTO = Limit("above 0, or auto", lambda value: value > 0 or value is AUTO)
POSITIVE = Limit("above 0", lambda value: value > 0)
NOT_NEGATIVE = Limit("0 or more", lambda value: value >= 0)
TWO_OR_MORE = Limit("2 or more", lambda value: value >= 2)
BELOW_ONE = Limit("at least 0 and below 1", lambda value: 0 <= value < 1)
UP_TO_ONE = Limit("from 0 to 1", lambda value: 0 <= value <= 1)
PROBABILITY = Limit("above 0 and below 1", lambda value: 0 < value < 1)
RATE = Limit("above 0 and at most 1", lambda value: 0 < value <= 1)
SEED = Limit("from 0 to 2^63 - 1", lambda value: 0 <= value < 2**63)


def option(
    help: str,
    default: Any = MISSING,
    *,
    aliases: tuple[str, ...] = (),
    limit: Limit | None = None,
    bare: str | None = None,
) -> Any:
    """A field that is also a flag. With no default the flag is required.

    `bare` is what the flag means when no value follows it.
    """
    metadata = {"help": help, "aliases": aliases, "limit": limit, "bare": bare}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class Option:
    """What the parser, the help and the docs need to know about one field."""

    name: str
    kind: type  # bool, int, float, str, Path, or tuple for a list of words
    choices: tuple[str, ...]
    default: Any
    help: str
    aliases: tuple[str, ...]
    limit: Limit | None
    bare: str | None

    @property
    def required(self) -> bool:
        return self.default is MISSING

    @property
    def spellings(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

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
    """Options that belong together. An instance is valid, however it was made."""

    def __post_init__(self) -> None:
        for declared in options_of(type(self)):
            value = getattr(self, declared.name)
            if value is not None:
                declared.check(value)
        self.check_together()

    def check_together(self) -> None:
        """Refuse values that are each valid but contradict one another."""


def options_of(group: type[Group]) -> list[Option]:
    return [
        Option(each.name, *_kind_and_choices(each.type), each.default, **each.metadata)
        for each in fields(group)
    ]


def _kind_and_choices(annotation: Any) -> tuple[type, tuple[str, ...]]:
    if isinstance(annotation, UnionType) or NoneType in get_args(annotation):
        (annotation,) = (each for each in get_args(annotation) if each is not NoneType)
    if get_origin(annotation) is Literal:
        return str, get_args(annotation)
    return get_origin(annotation) or annotation, ()
