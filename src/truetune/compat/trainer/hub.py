"""Writes the model card, and uploads the output folder to the Hub.

A private run's card is its statement, and gets no losses or metrics. Only the files that the
statement lists are uploaded.
"""

import glob
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, ModelCard
from transformers.modelcard import TrainingSummary

from truetune.errors import InputError, PrivacyError
from truetune.privacy.model_card import BESIDE_ANOTHER, CARD, ORDINARY_MARK, is_our_card
from truetune.privacy.model_folder import REPLACED_FILES
from truetune.privacy.release import verified_statement
from truetune.privacy.statement import STATEMENT_FILE
from truetune.storage import write_atomically
from truetune.training.save import name_other_files
from truetune.training.terminal import Log

_NEVER_UPLOADED = ("_*", ".truetune-*", "checkpoint-*")


def create_repository(arguments: Any, token: str | None, private: bool | None) -> str:
    """Gives the repository's full name. It may exist already."""
    name = arguments.hub_model_id or Path(arguments.output_dir).absolute().name
    private = arguments.hub_private_repo if private is None else private
    try:
        api = HfApi(token=token or arguments.hub_token)
        return api.create_repo(name, private=private, exist_ok=True).repo_id
    except Exception as error:  # The Hub's client and the network each have their own.
        raise InputError(
            f'push_to_hub: the repository "{name}" cannot be made: {_cause(error)}. Check '
            "hub_model_id and the connection, and run `hf auth login`."
        ) from error


def upload(
    folder: Path, repository: str, is_private: bool, token: str | None, **options: Any
) -> Any:
    """An earlier model's files and statement leave the repository, as they leave a folder."""
    if is_private and not holds_statement(folder):
        raise PrivacyError(f"{folder} holds no private run's model to upload. Call train first.")
    names = _released_files(folder) if holds_statement(folder) else None
    try:
        return HfApi(token=token).upload_folder(
            repo_id=repository,
            folder_path=folder,
            allow_patterns=names and [glob.escape(name) for name in names],
            ignore_patterns=None if names else list(_NEVER_UPLOADED),
            delete_patterns=list(REPLACED_FILES),
            **options,
        )
    except Exception as error:
        raise InputError(
            f"push_to_hub: the model is saved in {folder}, but was not uploaded to {repository}: "
            f"{_cause(error)}. Call push_to_hub again."
        ) from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def holds_statement(folder: Path) -> bool:
    return (folder / STATEMENT_FILE).is_file()


def _released_files(folder: Path) -> list[str]:
    """Lists the files that a private run wrote, and refuses a folder in which they have changed."""
    return [*verified_statement(folder).get("sha256", ()), STATEMENT_FILE]


def write_card(
    trainer: Any, folder: Path, fields: Mapping[str, Any], is_private: bool, log: Log
) -> None:
    """`fields` are the arguments of `create_model_card`."""
    if holds_statement(folder):
        _add_metadata(folder / (CARD if is_our_card(folder / CARD) else BESIDE_ANOTHER), fields)
        log("The model card holds the privacy statement, and so no losses or metrics.")
        name_other_files(folder, _released_files(folder), log)
    elif is_private:
        log("The model card is written with the model, after a private run has trained it.")
    elif (folder / CARD).exists() and not is_our_card(folder / CARD):
        log(f"{folder / CARD} is your own, so no model card was written over it.")
    else:
        # With the mark, the card and its metrics go when another run replaces the model.
        text = TrainingSummary.from_trainer(trainer, **fields).to_model_card()
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / CARD, f"{text}\n{ORDINARY_MARK}\n")


def _add_metadata(path: Path, fields: Mapping[str, Any]) -> None:
    """Adds what the Hub files a model under. Paths on this machine are left out."""
    if not is_our_card(path):
        return
    card = ModelCard(path.read_text(encoding="utf-8"))
    names = {"base_model": fields["finetuned_from"], "datasets": fields["dataset_tags"]}
    metadata = {key: [n for n in _listed(v) if not Path(n).exists()] for key, v in names.items()}
    tags = (*_listed(card.data.get("tags")), *_listed(fields["tags"]), *_listed(fields["tasks"]))
    metadata |= {"tags": list(dict.fromkeys(tags))}
    for key, value in (metadata | {key: fields[key] for key in ("language", "license")}).items():
        if value:
            card.data[key] = value
    write_atomically(path, str(card).rstrip())


def _listed(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
