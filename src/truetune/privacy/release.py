"""The release: the files of an output folder, which are all that a run may give to others."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from truetune.errors import InputError, PrivacyError
from truetune.privacy import history as histories
from truetune.privacy import statement as statements
from truetune.privacy.history import CONFIG_KEY, History, HistoryEntry
from truetune.privacy.model_card import BESIDE_ANOTHER, CARD, is_our_card
from truetune.storage import flush_to_disk, read_versioned, rename_durably, write_atomically

USAGE_FILE = "truetune.json"
RUN_MARKER = "NOT_FOR_RELEASE.txt"
_LOCK = ".truetune-lock"
# Both lie in the output folder, since only a rename within one file system is atomic.
_STAGING, _INCOMING = ".truetune-staging", ".truetune-incoming"
_MANIFEST = ".manifest.json"

_WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "pytorch_model.bin",
    "pytorch_model-?????-of-?????.bin",
)
# Loaders read these, so an earlier model's must not stay beside a new one.
_MODEL_FILES = (
    *_WEIGHTS,
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "adapter_config.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    USAGE_FILE,
    histories.FILE_NAME,
)
# The rest of what a private release may hold: vocabularies, a processor's settings, a model's own
# code, and adapters that have a name.
_ALSO_ALLOWED = (
    *("*vocab*", "merges.txt", "*.model", "*.spm", "*.codes", "*.tiktoken", "tekken.json"),
    *("*.tokenizer", "dict.txt", "emoji.json", "byte_maps.json", "normalizer.json", "word_*.json"),
    *("*processor_config.json", "additional_chat_templates/*.jinja", "*.py"),
    *("*/adapter_config.json", "*/adapter_model.safetensors"),
)
_CLAIMS = (CARD, BESIDE_ANOTHER, statements.FILE_NAME)
# What a new model takes the place of, wherever the folder is copied to.
REPLACED_FILES = (*_MODEL_FILES, BESIDE_ANOTHER, statements.FILE_NAME)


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
    return folder.is_dir() and bool(_files_like(folder, _WEIGHTS))


def recover(folder: Path) -> None:
    """Finishes the replacement of a model, if its writer was killed in the middle of it."""
    if (folder / _INCOMING).exists():
        with locked(folder):
            pass


def write_release(
    folder: Path,
    write_model: Callable[[Path], None],
    history: History,
    statement: dict[str, Any] | None = None,
    card: str | None = None,
) -> list[str]:
    """Replaces the model in `folder`, which the caller has locked. Returns the names written.

    Under a statement, only allowed files are released, and the statement lists their digests. The
    old model is untouched until the new one is whole on the disk. From then on the replacement is
    finished even if it is interrupted: at once, or after a kill by the next reader or writer.
    """
    with _staging(folder) as staging:
        write_model(staging)
        if statement is not None:
            _require_allowed(staging)
        _write_history(staging, history)
        if card is not None:
            has_own = (folder / CARD).exists() and not is_our_card(folder / CARD)
            write_atomically(staging / (BESIDE_ANOTHER if has_own else CARD), card)
        if statement is not None:
            _write_statement(staging, statement)
        names = _names_in(staging)
        write_atomically(staging / _MANIFEST, json.dumps(names))
        for name in names:
            # safetensors would leave the weights open to their owner alone.
            shutil.copymode(staging / _MANIFEST, staging / name)
            flush_to_disk(staging / name)
        try:
            rename_durably(staging, folder / _INCOMING)
            _finish_replacing(folder)
        finally:
            _finish_replacing(folder)
    return names


def try_release(folder: Path, write_model: Callable[[Path], None], is_private: bool) -> None:
    """Writes the model and discards it, so that a save which cannot work fails before training."""
    with _staging(folder) as staging:
        write_model(staging)
        if is_private:
            _require_allowed(staging)


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    staging = folder / _STAGING
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _require_allowed(staging: Path) -> None:
    for name in _names_in(staging):
        if not _matches(name, (*_MODEL_FILES, *_ALSO_ALLOWED)):
            raise PrivacyError(
                f"Saving the model or its tokenizer writes {name}, which a private run does not "
                "release, as it cannot tell what the file holds. Use transformers' own "
                "save_pretrained, and write that file yourself."
            )


def _write_history(staging: Path, history: History) -> None:
    write_atomically(staging / histories.FILE_NAME, json.dumps(history.stored(), indent=2))
    for path in (*staging.glob("config.json"), *staging.rglob("adapter_config.json")):
        config, entry = json.loads(path.read_bytes()), {CONFIG_KEY: history.stored()}
        if path.name == "adapter_config.json":  # peft keeps no key of ours but under this one.
            entry = {"auto_mapping": (config.get("auto_mapping") or {}) | entry}
        write_atomically(path, json.dumps(config | entry, indent=2, sort_keys=True))


def _write_statement(staging: Path, statement: dict[str, Any]) -> None:
    if statement["format_version"] > 1:
        digests = {name: _digest_of(staging / name) for name in _names_in(staging)}
        statement = statement | {"sha256": digests}
    text = json.dumps(statement, indent=2, allow_nan=False)
    write_atomically(staging / statements.FILE_NAME, text)


def _finish_replacing(folder: Path) -> None:
    """Moves a model that is whole into place. It may be interrupted and called again.

    The old statement goes first and the new one comes last, so neither stands beside weights that
    it does not cover.
    """
    incoming = folder / _INCOMING
    if (incoming / _MANIFEST).is_file():
        names, waiting = json.loads((incoming / _MANIFEST).read_bytes()), _names_in(incoming)
        for name in _CLAIMS:
            is_old = name in waiting or name not in names
            if is_old and (name == statements.FILE_NAME or is_our_card(folder / name)):
                (folder / name).unlink(missing_ok=True)
        for name in waiting:
            if name not in _CLAIMS:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (incoming / name).replace(folder / name)
        for path in _files_like(folder, _MODEL_FILES):
            if path.name not in names:
                path.unlink()
        for name in _CLAIMS:
            if name in waiting:
                (incoming / name).replace(folder / name)
        flush_to_disk(folder)
    shutil.rmtree(incoming, ignore_errors=True)


def verified_statement(folder: Path) -> dict[str, Any]:
    """The folder's statement, or a refusal if the files are not those that it was written for.

    A statement of format 1 has no digests. The card may be edited.
    """
    recover(folder)
    statement = statements.read_statement(folder)
    if statement["format_version"] == 1:
        return statement
    if not isinstance(digests := statement.get("sha256"), dict):
        raise InputError(f'{folder / statements.FILE_NAME}: "sha256" is damaged. Restore it.')
    for name in sorted({*digests, *(path.name for path in _files_like(folder, _MODEL_FILES))}):
        path = folder / name
        if name not in _CLAIMS and not (path.is_file() and digests.get(name) == _digest_of(path)):
            change = "added" if name not in digests else "changed" if path.exists() else "removed"
            raise PrivacyError(
                f"{path} was {change} after {statements.FILE_NAME} "
                "was written, so its guarantee does not cover this folder. Restore the original."
            )
    return statement


def history_of_folder(folder: Path) -> History:
    """Empty if truetune did not write the folder. Releases of format 1 have no file for it."""
    recover(folder)
    if (path := folder / histories.FILE_NAME).is_file():
        return History.of(read_versioned(path, histories.FORMAT_VERSION), path)
    if (path := folder / statements.FILE_NAME).is_file():
        return statements.history_in(statements.read_statement(folder), _digest_of(path), path)
    if (folder / USAGE_FILE).is_file() or (folder / "run" / RUN_MARKER).is_file():
        return History((HistoryEntry(hashlib.sha256(bytes(folder.resolve())).hexdigest()),))
    return History()


def copy_release(folder: Path, to: Path, with_model: bool) -> None:
    """Copies the tokenizer's and the processor's files, and `with_model` all that loads a model."""
    left_out = [USAGE_FILE, histories.FILE_NAME]
    if not with_model:
        left_out += [*_WEIGHTS, "*.index.json", "*adapter_config.json", "*.safetensors"]
        left_out += ["config.json", "generation_config.json"]
    names = _names_in(folder)
    if (folder / statements.FILE_NAME).is_file():  # The user's own files are not covered.
        names = list(statements.read_statement(folder).get("sha256", names))
    for name in names:
        is_ours = _matches(name, (*_MODEL_FILES, *_ALSO_ALLOWED)) and not _matches(name, left_out)
        is_nested = name.rpartition("/")[0] not in ("", "additional_chat_templates")
        if is_ours and not is_nested:
            (to / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(folder / name, to / name)


def weights_revision(folder: Path) -> str | None:
    """A digest of a local model's weights, which stands in for a commit on the Hub."""
    digests = "".join(map(_digest_of, _files_like(folder, _WEIGHTS)))
    return f"sha256:{hashlib.sha256(digests.encode()).hexdigest()}" if digests else None


def _digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _names_in(folder: Path) -> list[str]:
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != _MANIFEST)
    return sorted(path.relative_to(folder).as_posix() for path in files)


def _files_like(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _matches(path.name, patterns))


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
