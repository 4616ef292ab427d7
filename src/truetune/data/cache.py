"""A folder of entries that are whole or absent, and that only their owner can read.

An entry is one file: its content, its facts as JSON, the length of those, and a checksum of it all.
Its key is a digest of everything that decides a record's tokens.
"""

import hashlib
import json
import mmap
import os
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

from filelock import FileLock

from truetune.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Write = Callable[[bytes], object]
Build = Callable[[Write], dict[str, Any]]  # writes the content, and returns the facts

_NUMBER = struct.Struct("<I")
_READ_BYTES = 1 << 20

_LIBRARIES = ("transformers", "tokenizers", "sentencepiece", "jinja2", "pyarrow", "openpyxl")
# Settings that code may change on a loaded tokenizer, and that are not always saved with it.
_SWITCHES = ("split_special_tokens", "sanitize_control_tokens", "src_lang", "tgt_lang")


class Entry(NamedTuple):
    content: bytes | memoryview
    facts: dict[str, Any]


def usual_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home) / "truetune"


@dataclass(frozen=True)
class Cache:
    parent: Path

    @property
    def folder(self) -> Path:
        """We make a folder of our own, since the user's may be open to others."""
        return self.parent / "tokenised"

    def entry(self, key: str, build: Build) -> Entry:
        """Maps the entry, which it builds if need be. Raises OSError if it cannot be written."""
        path = self.folder / key
        if entry := _read(path):
            return entry
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_ours(self.folder.stat()):
            raise PermissionError(0, "it belongs to another user")
        self.folder.chmod(0o700)
        with ExitStack() as held:
            # The lock only saves work: where there is none, the rename still keeps entries whole.
            with suppress(OSError, NotImplementedError):
                held.enter_context(FileLock(self.folder / f"{key}.lock", mode=0o600))
                for abandoned in self.folder.glob(f"{key}.*.partial"):
                    abandoned.unlink()
            if entry := _read(path):
                return entry
            _write(path, build)
        if entry := _read(path):
            return entry
        raise OSError(0, "what was written cannot be read back")


def _write(path: Path, build: Build) -> None:
    descriptor, partial = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)  # mode 600
    checksum = 0
    try:
        with open(descriptor, "wb") as file:

            def write(data: bytes) -> None:
                nonlocal checksum
                checksum = zlib.crc32(data, checksum)
                file.write(data)

            facts = json.dumps([path.name, build(write)]).encode()
            write(facts + _NUMBER.pack(len(facts)))
            file.write(_NUMBER.pack(checksum))
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _read(path: Path) -> Entry | None:
    """Returns None for an entry that is absent, damaged, or not this user's."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if not _is_ours(status) or not _is_sound(file, status.st_size):
                return None
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        end = len(mapped) - 2 * _NUMBER.size
        start = end - _NUMBER.unpack_from(mapped, end)[0]
        key, facts = json.loads(bytes(mapped[start:end]))
    except (OSError, ValueError, struct.error):
        return None
    return Entry(mapped[:start], facts) if key == path.name else None


def _is_sound(file: BinaryIO, size: int) -> bool:
    """Reads the file, because going through the mapping would make all of it resident."""
    checksum, left = 0, size - _NUMBER.size
    while left > 0 and (data := file.read(min(left, _READ_BYTES))):
        checksum, left = zlib.crc32(data, checksum), left - len(data)
    return file.read() == _NUMBER.pack(checksum)


def _is_ours(status: os.stat_result) -> bool:
    return not hasattr(os, "geteuid") or status.st_uid == os.geteuid()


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
