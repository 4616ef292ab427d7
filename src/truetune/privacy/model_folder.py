"""Locks a model's folder, and replaces the model in it whole or not at all.

A statement names its files by their digests, so a folder that was left half replaced is refused.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from truetune.errors import InputError
from truetune.privacy.history import HISTORY_FILE
from truetune.privacy.model_card import BESIDE_ANOTHER, CARD, is_our_card
from truetune.privacy.release_files import (
    ALLOWED_FILES,
    MANIFEST,
    MODEL_FILES,
    SYNTHETIC_FILE,
    USAGE_FILE,
    WEIGHT_FILES,
    digest_of,
    files_like,
    matches,
    names_in,
)
from truetune.privacy.statement import STATEMENT_FILE, read_statement
from truetune.storage import flush_to_disk, rename_durably, write_atomically

_LOCK = ".truetune-lock"
# Both lie in the output folder, since only a rename within one file system is atomic.
_STAGING, _INCOMING = ".truetune-staging", ".truetune-incoming"
CLAIMS = (CARD, BESIDE_ANOTHER, STATEMENT_FILE)
# What a new model takes the place of, wherever the folder is copied to.
REPLACED_FILES = (*MODEL_FILES, BESIDE_ANOTHER, STATEMENT_FILE)


@contextmanager
def locked(folder: Path, flag: str = "--output_dir") -> Iterator[None]:
    """Refuses a second writer. Folders that it had to make go again if they stay empty."""
    made = [path for path in (folder, *folder.absolute().parents) if not path.exists()]
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it, or choose another {flag}."
        ) from None
    except OSError as error:
        raise InputError(f"{flag}: {folder} cannot be written: {error.strerror}.") from error
    try:
        _finish_replacing(folder)
        yield
    finally:
        (folder / _LOCK).unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            for path in made:
                path.rmdir()


def is_temporary(path: Path) -> bool:
    return path.name in (_LOCK, _STAGING)


def holds_model(folder: Path) -> bool:
    return folder.is_dir() and bool(files_like(folder, WEIGHT_FILES))


def names_to_verify(folder: Path, statement: dict[str, Any]) -> list[str]:
    """Gives the files that a statement lists, and others that a reader would take it to cover."""
    names = {*statement["sha256"], *(path.name for path in files_like(folder, MODEL_FILES))}
    names -= {*CLAIMS, SYNTHETIC_FILE}
    if statement.get("covers_synthetic_rows") and (folder / SYNTHETIC_FILE).exists():
        names.add(SYNTHETIC_FILE)
    return sorted(names)


def recover(folder: Path) -> None:
    """Finishes the replacement of a model, if its writer was killed in the middle of it."""
    if (folder / _INCOMING).exists():
        with locked(folder):
            pass


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def replace_model(folder: Path, staging: Path, kept: Sequence[str] = ()) -> list[str]:
    """Moves the staged model into `folder`, which the caller has locked, and returns its files.

    The old model is untouched until the new one is whole on the disk. From then on the replacement
    is finished even if it is interrupted: at once, or after a kill by the next reader or writer.
    The old model's files go, unless they are `kept`.
    """
    names = names_in(staging)
    write_atomically(staging / MANIFEST, json.dumps([*names, *kept]))
    for name in names:
        # safetensors would leave the weights open to their owner alone.
        shutil.copymode(staging / MANIFEST, staging / name)
        flush_to_disk(staging / name)
    try:
        rename_durably(staging, folder / _INCOMING)
        _finish_replacing(folder)
    finally:
        _finish_replacing(folder)
    return names


def _finish_replacing(folder: Path) -> None:
    """Moves a model that is whole into place. It may be interrupted and called again.

    The old statement goes first and the new one comes last, so neither stands beside weights that
    it does not cover.
    """
    incoming = folder / _INCOMING
    if (incoming / MANIFEST).is_file():
        names, waiting = json.loads((incoming / MANIFEST).read_bytes()), names_in(incoming)
        for name in CLAIMS:
            is_old = name in waiting or name not in names
            if is_old and (name == STATEMENT_FILE or is_our_card(folder / name)):
                (folder / name).unlink(missing_ok=True)
        for name in waiting:
            if name not in CLAIMS:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (incoming / name).replace(folder / name)
        for path in files_like(folder, MODEL_FILES):
            if path.name not in names:
                path.unlink()
        for name in CLAIMS:
            if name in waiting:
                (incoming / name).replace(folder / name)
        flush_to_disk(folder)
    shutil.rmtree(incoming, ignore_errors=True)


def copy_release(folder: Path, to: Path, with_model: bool) -> None:
    """Copies the tokenizer's and the processor's files, and `with_model` all that loads a model."""
    left_out = [USAGE_FILE, HISTORY_FILE]
    if not with_model:
        left_out += [*WEIGHT_FILES, "*.index.json", "*adapter_config.json", "*.safetensors"]
        left_out += ["config.json", "generation_config.json"]
    names = names_in(folder)
    if (folder / STATEMENT_FILE).is_file():  # The user's own files are not covered.
        names = list(read_statement(folder).get("sha256", names))
    for name in names:
        is_ours = matches(name, ALLOWED_FILES) and not matches(name, left_out)
        is_nested = name.rpartition("/")[0] not in ("", "additional_chat_templates")
        if is_ours and not is_nested:
            (to / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, to / name)


def weights_revision(folder: Path) -> str | None:
    """A digest of a local model's weights, which stands in for a commit on the Hub."""
    digests = "".join(map(digest_of, files_like(folder, WEIGHT_FILES)))
    return f"sha256:{hashlib.sha256(digests.encode()).hexdigest()}" if digests else None
