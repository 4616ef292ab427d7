"""Turn the words of a flag into a typed value. YAML values take the same way, as words."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from truetune.errors import InputError
from truetune.settings.options import AUTO, POSITIVE_OR_AUTO, Option

_TRUTH = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(
    ("false", "f", "no", "n", "0"), False
)


def _path(word: str) -> Path:
    if not word:
        raise ValueError("an empty path would mean the current folder")
    return Path(word).expanduser()


_CONVERTERS: dict[type, tuple[Callable[[str], Any], str]] = {
    bool: (lambda word: _TRUTH[word.lower()], "True or False"),
    int: (int, "a whole number"),
    float: (float, "a number"),
    str: (str, "text"),
    Path: (_path, "a path"),
}


def value_of(option: Option, words: Sequence[str], where: str) -> Any:
    """The value that `words` spell. `where` names the flag or key in a refusal."""
    words = words or ([option.bare] if option.bare else [])
    if option.kind is tuple and words:
        return _listed(words)
    if len(words) != 1:
        raise InputError(f"{where} takes one value, not {len(words)}.")
    if option.limit is POSITIVE_OR_AUTO and words[0].lower() == "auto":
        return AUTO
    convert, expected = _CONVERTERS[option.kind]
    try:
        return convert(words[0])
    except (ValueError, KeyError):
        raise InputError(f'{where} needs {expected}, not "{words[0]}".') from None


def words_of(value: Any) -> list[str]:
    """A value from Python or JSON, as it would be typed after its flag."""
    return [str(each) for each in (value if isinstance(value, list | tuple) else [value])]


def _listed(words: Sequence[str]) -> tuple[str, ...]:
    """Both `q_proj v_proj` and `q_proj,v_proj`. Among several words a comma is just a character."""
    if len(words) == 1:
        return tuple(word.strip() for word in words[0].split(","))
    return tuple(words)
