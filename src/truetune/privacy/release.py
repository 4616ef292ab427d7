"""The release: the files of an output folder, which are all that a run may give to others.

A private release holds only allowed files, and its statement lists the SHA-256 of each.
"""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from truetune.errors import InputError, PrivacyError
from truetune.privacy.history import (
    CONFIG_KEY,
    HISTORY_FILE,
    HISTORY_VERSION,
    History,
    HistoryEntry,
)
from truetune.privacy.model_card import BESIDE_ANOTHER, CARD, is_our_card
from truetune.privacy.model_folder import names_to_verify, recover, replace_model, staging_in
from truetune.privacy.release_files import (
    ALLOWED_FILES,
    RUN_MARKER,
    USAGE_FILE,
    digest_of,
    matches,
    names_in,
)
from truetune.privacy.statement import STATEMENT_FILE, history_in, read_statement
from truetune.storage import read_versioned, write_atomically


def write_release(
    folder: Path,
    write_model: Callable[[Path], None],
    history: History,
    statement: dict[str, Any] | None = None,
    card: str | None = None,
) -> list[str]:
    """Replaces the model in `folder`, which the caller has locked. Returns the names written."""
    with staging_in(folder) as staging:
        write_model(staging)
        if statement is not None:
            _require_allowed(staging)
        _write_history(staging, history)
        if card is not None:
            has_own = (folder / CARD).exists() and not is_our_card(folder / CARD)
            write_atomically(staging / (BESIDE_ANOTHER if has_own else CARD), card)
        if statement is not None:
            _write_statement(staging, statement)
        return replace_model(folder, staging)


def try_release(folder: Path, write_model: Callable[[Path], None], is_private: bool) -> None:
    """Writes the model and discards it, so that a save which cannot work fails before training."""
    with staging_in(folder) as staging:
        write_model(staging)
        if is_private:
            _require_allowed(staging)


def _require_allowed(staging: Path) -> None:
    for name in names_in(staging):
        if not matches(name, ALLOWED_FILES):
            raise PrivacyError(
                f"Saving the model or its tokenizer writes {name}, which a private run does not "
                "release, as it cannot tell what the file holds. Use transformers' own "
                "save_pretrained, and write that file yourself."
            )


def _write_history(staging: Path, history: History) -> None:
    write_atomically(staging / HISTORY_FILE, json.dumps(history.stored(), indent=2))
    for path in (*staging.glob("config.json"), *staging.rglob("adapter_config.json")):
        config, entry = json.loads(path.read_bytes()), {CONFIG_KEY: history.stored()}
        if path.name == "adapter_config.json":  # peft keeps no key of ours but under this one.
            entry = {"auto_mapping": (config.get("auto_mapping") or {}) | entry}
        write_atomically(path, json.dumps(config | entry, indent=2, sort_keys=True))


def _write_statement(staging: Path, statement: dict[str, Any]) -> None:
    if statement["format_version"] > 1:
        digests = {name: digest_of(staging / name) for name in names_in(staging)}
        statement = statement | {"sha256": digests}
    text = json.dumps(statement, indent=2, allow_nan=False)
    write_atomically(staging / STATEMENT_FILE, text)


def verified_statement(folder: Path) -> dict[str, Any]:
    """Returns the folder's statement, or refuses files that it was not written for.

    Format 1 has no digests. The card may be edited, and synthetic rows may be moved away.
    """
    recover(folder)
    statement = read_statement(folder)
    if statement["format_version"] == 1:
        return statement
    if not isinstance(digests := statement.get("sha256"), dict):
        raise InputError(f'{folder / STATEMENT_FILE}: "sha256" is damaged. Restore it.')
    for name in names_to_verify(folder, statement):
        path = folder / name
        if not (path.is_file() and digests.get(name) == digest_of(path)):
            change = "added" if name not in digests else "changed" if path.exists() else "removed"
            raise PrivacyError(
                f"{path} was {change} after {STATEMENT_FILE} "
                "was written, so its guarantee does not cover this folder. Restore the original."
            )
    return statement


def history_of_folder(folder: Path) -> History:
    """It is empty if truetune did not write the folder. Format 1 had no file for it."""
    recover(folder)
    if (path := folder / HISTORY_FILE).is_file():
        return History.of(read_versioned(path, HISTORY_VERSION), path)
    if (path := folder / STATEMENT_FILE).is_file():
        return history_in(read_statement(folder), digest_of(path), path)
    if (folder / USAGE_FILE).is_file() or (folder / "run" / RUN_MARKER).is_file():
        return History((HistoryEntry(hashlib.sha256(bytes(folder.resolve())).hexdigest()),))
    return History()
