"""A folder of entries that are whole or absent, and that only their owner can read.

An entry is one file: its content, its facts as JSON, the length of those, and a checksum of it all.
"""

import json
import mmap
import os
import struct
import tempfile
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from filelock import FileLock

Write = Callable[[bytes], object]
Build = Callable[[Write], dict[str, Any]]  # writes the content, and returns the facts

_NUMBER = struct.Struct("<I")
_READ_BYTES = 1 << 20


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
