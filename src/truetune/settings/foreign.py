"""Translates another tool's settings into our options, by a table with a policy for each key."""

import difflib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.settings.parser import ParsedArgs, Parser

_MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Mapped:
    """The key sets the option `name`. `convert` may return None (unset), or raise ValueError."""

    name: str
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Read:
    """Other code reads the key, as `meaning` tells the user."""

    meaning: str


@dataclass(frozen=True)
class NoEffect:
    reason: str


@dataclass(frozen=True)
class Refused:
    """The key is an error, unless it is switched off."""

    reason: str


KeyPolicy = Mapped | Read | NoEffect | Refused


def each_of(keys: str, policy: KeyPolicy, within: str = "") -> dict[str, KeyPolicy]:
    return {within + key: policy for key in keys.split()}


def no_effect_clauses(keys: Iterable[str], policies: Mapping[str, KeyPolicy]) -> Iterator[str]:
    """Returns a clause for each reason why some of the keys have no effect."""
    by_reason: dict[str, list[str]] = {}
    for key in keys:
        if isinstance(policy := policies[key], NoEffect):
            by_reason.setdefault(policy.reason, []).append(key)
    return (f"since {reason}: {', '.join(names)}" for reason, names in by_reason.items())


def choice_of(choices: Mapping[Any, Any]) -> Callable[[Any], Any]:
    by_spelling = {str(key).lower(): value for key, value in choices.items()}

    def convert(value: Any) -> Any:
        if str(value).lower() not in by_spelling:
            raise ValueError(f"choose from {', '.join(map(json.dumps, choices))}")
        return by_spelling[str(value).lower()]

    return convert


switch = choice_of({True: True, False: False})


class ForeignFile:
    """A file's keys, as dotted paths, merged one by one into the options that the flags gave."""

    def __init__(
        self, flag: str, policies: Mapping[str, KeyPolicy], parsed: ParsedArgs, parser: Parser
    ) -> None:
        """The flag names the file. From Python, it may hold the file's object instead."""
        named = parsed.values[flag]
        is_a_file = not isinstance(named, dict)
        self.path = named if is_a_file else flag
        self._policies, self._parser = policies, parser
        pairs = self._flattened(_read_object(named) if is_a_file else named, "")
        self.keys = _without_twins(pairs, self.path)  # "a.b" may repeat "b" inside "a".
        self.values, self._arguments = dict(parsed.values), parsed.arguments
        self._sources, self._remarks = dict(parsed.sources), list(parsed.remarks)

    def set(self, name: str, value: Any, key: str) -> None:
        """Refuses a value that differs from a flag's or another key's, naming both."""
        source = f"{self.path}: {key}"
        value = self._parser.value_of(name, value, source)
        if self.values.setdefault(name, value) != value:
            other = self._sources.get(name, f"--{name}")
            raise InputError(
                f"{source} gives {name} {_shown(value)}, but {other} gives "
                f"{_shown(self.values[name])}. Make them agree, or remove one."
            )
        self._sources.setdefault(name, source)

    def converted(self, key: str, convert: Callable[[Any], Any], default: Any = None) -> Any:
        try:
            return convert(self.keys[key]) if key in self.keys else default
        except (ValueError, TypeError) as error:
            value = json.dumps(self.keys[key])
            raise InputError(f"{self.path}: {key} cannot be {value}: {error}.") from None

    def remark(self, text: str) -> None:
        self._remarks.append(f"{self.path}: {text}")

    def translated(self) -> ParsedArgs:
        for key, value in self.keys.items():
            policy = self._policy_of(key)
            if isinstance(policy, Refused) and not _is_off(value):
                raise InputError(f"{self.path}: {key} is not supported: {policy.reason}.")
            if (
                isinstance(policy, Mapped)
                and (new := self.converted(key, policy.convert)) is not None
            ):
                self.set(policy.name, new, key)
        for clause in no_effect_clauses(self.keys, self._policies):
            self.remark(f"no effect, {clause}.")
        return ParsedArgs(self.values, tuple(self._remarks), self._sources, self._arguments)

    def _flattened(self, block: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        """Leaves out "auto" and null, which both mean that the flags decide."""
        for name, value in block.items():
            key = prefix + name
            opens = any(known.startswith(f"{key}.") for known in self._policies)
            if isinstance(value, dict) and opens:
                yield from self._flattened(value, f"{key}.")
            elif value is not None and str(value).strip().lower() != "auto":
                yield key, value

    def _policy_of(self, key: str) -> KeyPolicy:
        if key in self._policies:
            return self._policies[key]
        nearest = difflib.get_close_matches(key, self._policies, n=1, cutoff=0.8)
        remedy = f"Did you mean {nearest[0]}?" if nearest else "Remove it."
        raise InputError(f"{self.path}: {key} is not a key that truetune knows. {remedy}")


def _is_off(value: Any) -> bool:
    if isinstance(value, dict):
        return not value or not value.get("enabled", True)
    return not value or str(value).lower() in ("false", "none")


def _shown(value: Any) -> str:
    return " ".join(value) if isinstance(value, tuple) else str(value)


def _without_twins(pairs: Iterable[tuple[str, Any]], path: Path | str) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for name, value in pairs:
        if name in block:
            raise InputError(f'{path}: "{name}" is given twice. Remove one.')
        block[name] = value
    return block


def _read_object(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a file of options.")
        found = json.loads(content, object_pairs_hook=lambda pairs: _without_twins(pairs, path))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    except (UnicodeDecodeError, RecursionError):
        raise InputError(f"{path} is not a JSON file of options. Save it as UTF-8.") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold one JSON object, in curly brackets.")
    return found
