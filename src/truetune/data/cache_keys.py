"""Makes cache keys from digests of everything that decides a record's tokens."""

import hashlib
import json
import sys
import tempfile
from collections.abc import Iterable
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LIBRARIES = ("transformers", "tokenizers", "sentencepiece", "jinja2", "pyarrow", "openpyxl")
# Settings that code may change on a loaded tokenizer, and that are not always saved with it.
_SWITCHES = ("split_special_tokens", "sanitize_control_tokens", "src_lang", "tgt_lang")


def key_of(*parts: object) -> str:
    """The key also covers the code that reads, tokenises and stores, and so an entry's format."""
    described = json.dumps([_code(), *parts], default=repr)
    return hashlib.sha256(described.encode()).hexdigest()[:40]


def content_digests(files: Iterable[Path]) -> list[tuple[str, str]]:
    """The names count too, as they choose a format and appear in messages."""
    try:
        return [(str(file), _digest(file)) for file in files]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None


def stamps(files: Iterable[Path]) -> list[tuple[int, int]]:
    """Returns sizes and times, which show that a file changed between two readings."""
    try:
        return [(status.st_size, status.st_mtime_ns) for status in map(Path.stat, files)]
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None


def tokenizer_digests(tokenizer: "PreTrainedTokenizerBase") -> list[object]:
    """Covers the files that a tokenizer saves, which define it and hold its templates."""
    tokenizer("a")  # drops any padding or truncation left by the last call, which would be saved
    with tempfile.TemporaryDirectory() as folder:
        try:
            tokenizer.save_pretrained(folder)
        except Exception as error:  # `tokenizers` reports a full disk as a plain Exception
            raise OSError(0, f"the tokenizer cannot be saved: {error}") from error
        files = sorted(file for file in Path(folder).rglob("*") if file.is_file())
        saved = [(file.name, _digest(file)) for file in files]
    switches = [getattr(tokenizer, name, None) for name in _SWITCHES]
    return [type(tokenizer).__name__, saved, switches, tokenizer.special_tokens_map]


def class_digests(value: object) -> list[str]:
    """Covers the source files of an object's class and of its base classes."""
    files = (
        getattr(sys.modules.get(kind.__module__), "__file__", None) for kind in type(value).__mro__
    )
    return [_digest(Path(file)) for file in files if file]


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _code() -> list[object]:
    modules = [_digest(module) for module in sorted(Path(__file__).parent.rglob("*.py"))]
    return [modules, sys.byteorder, list(map(_version, ("truetune", *_LIBRARIES)))]


def _version(library: str) -> str | None:
    try:
        return version(library)
    except PackageNotFoundError:
        return None
