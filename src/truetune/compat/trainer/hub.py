"""`push_to_hub`. Of a private run, only the files that its statement lists are uploaded."""

import glob
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from truetune.compat.trainer.model_card import holds_statement, released_files
from truetune.errors import InputError, PrivacyError
from truetune.privacy.model_folder import REPLACED_FILES

_NEVER_UPLOADED = ("_*", ".truetune-*", "checkpoint-*")


def create_repository(arguments: Any, token: str | None, private: bool | None) -> str:
    """Gives its full name. It may exist already."""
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
    names = released_files(folder) if holds_statement(folder) else None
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
