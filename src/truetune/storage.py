"""Small files that are written whole or not at all, and carry the version of their format."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from truetune.errors import InputError


def write_atomically(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(f"{text}\n".encode())


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Once the block ends, the new file outlasts a power cut. Until then the old one is whole."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        rename_durably(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def rename_durably(old: Path, new: Path) -> None:
    old.replace(new)
    flush_to_disk(new.parent)


def flush_to_disk(path: Path) -> None:
    """Makes a file's content, or a folder's names, outlast a power cut."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def read_versioned(path: Path, version: int) -> dict[str, Any]:
    """Reads a file of this format version or an earlier one."""
    try:
        stored = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore the original.") from None
    if not isinstance(stored, dict) or type(stored.get("format_version")) is not int:
        raise InputError(f"{path} was not written by truetune. Restore the original.")
    if not 1 <= stored["format_version"] <= version:
        raise InputError(
            f"{path} has format version {stored['format_version']}, and this truetune reads "
            f"up to version {version}. Upgrade truetune."
        )
    return stored
