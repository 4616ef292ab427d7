"""Defaults that can be told from the same values in a script.

`HfArgumentParser` passes every field to the constructor, and so does `dataclasses.replace`. So the
mark is on the value, which otherwise acts as the number or name that transformers has there.
"""

from dataclasses import field, fields
from typing import Any

import transformers

_THEIRS = {each.name: each for each in fields(transformers.TrainingArguments)}


class Unset:
    """A default that the script has not replaced."""


class _UnsetInt(Unset, int):
    pass


class _UnsetFloat(Unset, float):
    pass


class UnsetName(Unset, str):
    @property
    def value(self) -> str:
        """As on the enum that transformers would hold here."""
        return str(self)


def unset_field(name: str, default: float | None = None) -> Any:
    """transformers' numeric field of this name, with a marked default."""
    usual: Any = _THEIRS[name].default if default is None else default
    marked = _UnsetInt(usual) if isinstance(usual, int) else _UnsetFloat(usual)
    return field(default=marked, metadata=_THEIRS[name].metadata)


def without_mark(value: Any) -> Any:
    kind = {_UnsetInt: int, _UnsetFloat: float, UnsetName: str}.get(type(value))
    return kind(value) if kind else value
