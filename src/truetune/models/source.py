"""Finds a model's files and its own code, in a folder or at one commit on the Hub."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import constants, try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from huggingface_hub.file_download import repo_folder_name
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME, cached_file

from truetune.backend.architectures import auto_map_of
from truetune.errors import InputError
from truetune.privacy.release_files import RUN_MARKER

_COMMIT = re.compile(r"[0-9a-f]{40}")
_HUB_ADDRESS = re.compile(r"(?:https?://)?(?:huggingface|hf)\.co/([^/]+(?:/[^/]+)?).*")
_SOURCES = "_truetune_sources"


@dataclass(frozen=True)
class ModelSource:
    name: str
    commit: str | None = None  # None for a folder
    trust_remote_code: bool = False

    @classmethod
    def pinned(
        cls, name: str, revision: str | None = None, trust_remote_code: bool = False
    ) -> "ModelSource":
        """Resolves a branch or a tag once, so that every file is read from the same commit."""
        _refuse_near_misses(name)
        if Path(name).is_dir():
            return cls(name, None, trust_remote_code)
        cause = None
        for file in (CONFIG_NAME, ADAPTER_CONFIG_NAME):
            try:
                snapshot = Path(str(cached_file(name, file, revision=revision))).parent
                return cls(name, snapshot.name, trust_remote_code)
            except (OSError, ValueError) as error:
                cause = cause or error
        at = f' at the revision "{revision}"' if revision else ""
        raise InputError(
            f'The model "{name}" is not a folder, and could not be fetched from the Hugging Face '
            f"Hub{at}. Check the spelling and the connection; a gated model needs `hf auth login`."
        ) from cause

    def file(self, name: str) -> Path | None:
        """Gives None if the model has no such file."""
        found = cached_file(
            self.name,
            name,
            revision=self.commit,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        return Path(found) if found else None


def is_commit(revision: str | None) -> bool:
    return bool(revision and _COMMIT.fullmatch(revision))


def record_sources(model: nn.Module, base: ModelSource, adapters: ModelSource | None) -> None:
    """A transformers model does not remember its commit, nor a peft model its folder."""
    vars(model)[_SOURCES] = base, adapters


def recorded_sources(model: nn.Module) -> tuple[ModelSource | None, ModelSource | None]:
    """Gives the base model's source and the adapters', if truetune loaded them."""
    found = (vars(module)[_SOURCES] for module in model.modules() if _SOURCES in vars(module))
    return next(found, (None, None))


def loaded_commit(model: nn.Module, name: str) -> str | None:
    """Gives the commit of `name` that the model was loaded from, or None if that is unknown.

    For a model that a script loaded, it is known only if the cache holds a single commit.
    """
    base, _ = recorded_sources(model)
    if base is not None:
        return base.commit
    commits = cached_commits(name)
    return commits[0] if len(commits) == 1 else None


def cached_commits(name: str) -> list[str]:
    if not name or Path(name).is_dir():
        return []
    try:
        folder = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"))
        commits = sorted(path.name for path in folder.glob("snapshots/*"))
        configs = {each: try_to_load_from_cache(name, CONFIG_NAME, None, each) for each in commits}
    except HFValidationError:  # The name is not valid on the Hub.
        return []
    return [commit for commit, config in configs.items() if isinstance(config, str)]


def _refuse_near_misses(name: str) -> None:
    path = Path(name)
    if path.is_file():
        raise InputError(f"{name} is a file. Give the folder that holds the model's config.json.")
    if not path.exists() and (address := _HUB_ADDRESS.fullmatch(name)):
        raise InputError(f"{name} is a web address. Give the model's name: {address[1]}.")
    if (path / RUN_MARKER).is_file():
        raise InputError(f"{name} is a run folder. The model is in that run's --output_dir.")
    if (path.parent / RUN_MARKER).is_file() and (path / "progress.json").is_file():
        raise InputError(
            f"{name} is a checkpoint, not a model's folder. To go on from it, or to make a model "
            "of it, repeat its run's command with --resume_from_checkpoint."
        )


def has_remote_code(model: Any) -> bool:
    return isinstance(model, PreTrainedModel) and model._auto_class is not None


def untrusted(name: str) -> InputError:
    return InputError(
        f"{name} needs its own Python code to be run. Read that code, then add --trust_remote_code."
    )


def remote_class(source: ModelSource, config: PreTrainedConfig, auto_class: str) -> Any:
    """Imports the model's own class. Saving a model of that class also saves its code.

    It is not added to transformers' tables, where a later load would find it without any trust.
    """
    if not source.trust_remote_code:
        raise untrusted(source.name)
    reference = auto_map_of(config)[auto_class]
    found: Any = get_class_from_dynamic_module(reference, source.name, revision=source.commit)
    found.register_for_auto_class(auto_class)
    return add_generation_mixin_to_remote_model(found)


def lasting_name(name: str) -> str:
    """Gives a folder's full path, by which a saved model can find it from anywhere."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name
