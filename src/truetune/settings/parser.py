"""A command line generated from groups of options, which parses as Hugging Face's does.

The options of a YAML file are read into words, as if they had been typed as flags.
"""

import argparse
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import yaml

from truetune.errors import InputError
from truetune.settings.options import Group, Option, options_of, title_of
from truetune.settings.privacy import PrivacySettings, UnitSettings

G = TypeVar("G", bound=Group)

_METAVARS = {bool: "BOOL", int: "N", float: "X", str: "TEXT", Path: "PATH", tuple: "NAME"}

# A slip in one of these would change the guarantee, or train without one, so none is guessed at.
_PRIVACY_OPTIONS = {
    "sample_by",
    *(option.name for group in (PrivacySettings, UnitSettings) for option in options_of(group)),
}
# A flag or a key inside a value, where a quote, a typographic dash or an indent has put it.
_OPTION_IN_VALUE = re.compile(r"(?:^|\s)(?:[-\u2010-\u2015\u2212]+([\w-]+)|([\w-]+)\s*:)")


@dataclass(frozen=True)
class ParsedArgs:
    """The options that the user set, by their main names, and remarks on how they were set."""

    values: Mapping[str, Any]
    remarks: tuple[str, ...] = ()
    sources: Mapping[str, str] = field(default_factory=dict)  # of values that no flag gave
    arguments: tuple[str, ...] = ()  # as typed

    def build(self, group: type[G]) -> G:
        options = options_of(group)
        for option in options:
            if option.required and option.name not in self.values:
                raise InputError(f"--{option.name} is required. {option.help}")
        return group(**{o.name: self.values[o.name] for o in options if o.name in self.values})

    def without_effect(self, names: Iterable[str], reason: str) -> list[str]:
        """Returns a remark for each of these options that the user set."""
        return [f"--{name} has no effect {reason}." for name in names if name in self.values]


class _Argparse(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class Parser:
    """Reads flags and an optional YAML file into typed values. Anything unknown is refused."""

    def __init__(
        self,
        command: str,
        description: str,
        groups: Sequence[type[Group]],
        *,
        positional: str | None = None,
        refused: Mapping[str, str] | None = None,
    ) -> None:
        """`positional` names an option that may come without its flag.

        `refused` gives the reason for flags that users know from elsewhere and we do not take.
        """
        self.command, self.description, self.groups = command, description, groups
        self.positional, self.refused = positional, refused or {}
        self._by_spelling = {
            spelling: option
            for group in groups
            for option in options_of(group)
            for spelling in option.spellings
        }

    def parse(self, arguments: Sequence[str]) -> ParsedArgs:
        flags, files = self._split(arguments)
        if len(files) > 1:
            raise InputError(f"Give one YAML file, not {len(files)}: {', '.join(files)}.")
        typed, remarks = self._from_flags(flags)
        filed = self._from_file(Path(files[0])) if files else {}
        sources = {name: f"{files[0]}: {name}" for name in filed if name not in typed}
        return ParsedArgs({**filed, **typed}, tuple(remarks), sources, tuple(arguments))

    def value_of(self, name: str, value: Any, where: str) -> Any:
        """Converts and checks a value from Python or JSON, as if it were typed after the flag."""
        option = self._by_spelling[name]
        items = value if isinstance(value, list | tuple) else [value]
        converted = option.parse(list(map(str, items)), where)
        try:
            option.check(converted)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        return converted

    def _split(self, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
        """Takes YAML files out first, or `--bf16 run.yaml` would read one as a value."""
        flags: list[str] = []
        files: list[str] = []
        is_value = False
        for argument in arguments:
            if argument.startswith("--") and " " not in argument.partition("=")[0]:
                name, equals, value = argument[2:].partition("=")
                name = name.replace("-", "_")
                option = None if name == "help" else self._option(name, "--")
                kind = bool if option is None or option.bare else option.kind
                flags.append(f"--{name}{equals}{value}")
                is_value = not equals and kind not in (bool, tuple)
                continue
            is_file = argument.lower().endswith((".yaml", ".yml")) and not is_value
            (files if is_file else flags).append(argument)
            is_value = False
        return flags, files

    def _from_flags(self, flags: list[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the values, and remarks on flags that are given twice."""
        occurrences = vars(self._argparse().parse_args(flags))
        if self.positional and (bare := occurrences.pop("positional", None)) is not None:
            occurrences.setdefault(self.positional, []).append(bare)
        values: dict[str, Any] = {}
        remarks = []
        for name, all_words in occurrences.items():
            for words in all_words:
                listed = words if isinstance(words, list) else [words]
                value = self._typed(self._by_spelling[name], listed, f"--{name}")
                if name in values and values[name] != value:
                    if name in _PRIVACY_OPTIONS:
                        raise InputError(
                            f"--{name} is given twice, as {values[name]} and as {value}. "
                            "Remove one."
                        )
                    remarks.append(f"--{name} is given twice; the last value is used.")
                values[name] = value
        return values, remarks

    def _from_file(self, path: Path) -> dict[str, Any]:
        """A null key is left out, unless it bears on privacy."""
        values: dict[str, Any] = {}
        lines: dict[str, int] = {}
        for line, key, words in _read_config(path):
            prefix, spelling = f"{path}, line {line}: ", key.replace("-", "_")
            if words is None and spelling in self.refused:
                continue
            option = self._option(spelling, prefix)
            if option.name in lines:
                raise InputError(
                    f"{prefix}{option.name} is given twice, first on line {lines[option.name]}. "
                    "Remove one."
                )
            lines[option.name] = line
            if words is not None or option.name in _PRIVACY_OPTIONS:
                values[option.name] = self._typed(option, words or [], prefix + key)
        return values

    def _typed(self, option: Option, words: list[str], where: str) -> Any:
        if option.name in _PRIVACY_OPTIONS and not "".join(words).strip():
            raise InputError(f"{where} is blank. Give it a value, or remove it.")
        for flag, key in _OPTION_IN_VALUE.findall(" ".join(words)):
            name = (flag or key).replace("-", "_")
            if name in _PRIVACY_OPTIONS and name in self._by_spelling:
                raise InputError(
                    f"{where} has {name} inside its value, where it would not be read. "
                    "Check the quotes, dashes and indentation around it."
                )
        return option.parse(words, where)

    def _option(self, name: str, prefix: str) -> Option:
        if name in self._by_spelling:
            return self._by_spelling[name]
        if name in self.refused:
            raise InputError(f"{prefix}{name} is not supported: {self.refused[name]}.")
        nearest = difflib.get_close_matches(name, self._by_spelling, n=1)
        hint = f"Did you mean --{nearest[0]}?" if nearest else f"See `{self.command} --help`."
        raise InputError(f"{prefix}{name} is not an option of `{self.command}`. {hint}")

    def _argparse(self) -> argparse.ArgumentParser:
        bare = f" [{self.positional.upper()}]" if self.positional else ""
        parser = _Argparse(
            prog=self.command,
            usage=f"%(prog)s{bare} [flags] [config.yaml]",
            description=self.description,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        if self.positional:
            parser.add_argument("positional", nargs="?", default=None, help=argparse.SUPPRESS)
        for group in self.groups:
            section = parser.add_argument_group(title_of(group))
            for option in options_of(group):
                section.add_argument(*(f"--{s}" for s in option.spellings), **_shape_of(option))
        return parser


def _shape_of(option: Option) -> dict[str, Any]:
    shape: dict[str, Any] = {
        "dest": option.name,
        "action": "append",
        "metavar": _METAVARS[option.kind],
        "help": option.full_help.replace("%", "%%"),
    }
    if option.kind is bool:
        return shape | {"nargs": "?", "const": "True"}
    if option.bare:
        return shape | {"nargs": "*"}
    return shape | {"nargs": "+"} if option.kind is tuple else shape


def _read_config(path: Path) -> Iterator[tuple[int, str, list[str] | None]]:
    """Yields each key's line, name and words. A blank or null key has None for its words.

    Scalars stay as written, since YAML's own types read `2e-5` as text and `no` as false.
    """
    if (root := _compose(path)) is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold `flag: value` lines, such as `learning_rate: 1e-4`.")
    for key, value in root.value:
        line = key.start_mark.line + 1
        if key.tag.endswith(":merge"):
            raise InputError(f"{path}, line {line}: `<<` is not supported. Write each option out.")
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        name, words = _word(key, path), [_word(item, path) for item in items]
        yield line, name, None if value.tag.endswith(":null") else words


def _compose(path: Path) -> yaml.Node | None:
    try:
        documents = list(yaml.compose_all(path.read_bytes(), Loader=yaml.SafeLoader))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not a text file. Save it as UTF-8.") from None
    if len(documents) > 1:
        raise InputError(
            f"{path}, line {documents[1].start_mark.line + 1}: a second YAML document begins. "
            "Remove the `---` before it."
        )
    return documents[0] if documents else None


def _word(node: yaml.Node, path: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        line = node.start_mark.line + 1
        raise InputError(f"{path}, line {line}: options are not nested. Write `flag: value`.")
    return str(node.value)
