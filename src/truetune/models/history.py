"""Finds the runs that trained a model, on its modules, in its configs and in its folders.

A private run composes its epsilon with theirs, so `history_of` looks in every place that may tell.
"""

import copy
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from truetune.backend.architectures import unwrapped
from truetune.distributed.mesh import local_shard
from truetune.models.source import ModelSource, cached_commits, loaded_commit, recorded_sources
from truetune.privacy.history import CONFIG_KEY, History
from truetune.privacy.model_folder import weights_revision
from truetune.privacy.release import history_of_folder, verified_statement
from truetune.privacy.release_files import USAGE_FILE
from truetune.privacy.statement import STATEMENT_FILE

# As text on every module, the history follows copies, new adapters and merges.
_STAMP = "_truetune_history"


def stamp(model: nn.Module, history: History) -> None:
    """Records the history on a model that is about to change, and in the configs that it saves."""
    entry = {CONFIG_KEY: history.stored()}
    # The configs are copied first, since a script may give the same ones to its next model.
    shared = vars(unwrapped(model)).get("config")
    own = copy.copy(shared) if isinstance(shared, PreTrainedConfig) else None
    if own is not None:
        own.update(entry)
    text = json.dumps(history.stored())
    for module in model.modules():
        attributes = vars(module)
        attributes[_STAMP] = text
        if own is not None and attributes.get("config") is shared:
            attributes["config"] = own
        adapters = attributes.get("peft_config") or {}
        for name, config in adapters.items():
            adapters[name] = copy.copy(config)
            adapters[name].auto_mapping = (config.auto_mapping or {}) | entry


def stamped_history(model: nn.Module) -> History:
    """Gives the runs that trained the model in this process."""
    texts = dict.fromkeys(vars(each)[_STAMP] for each in model.modules() if _STAMP in vars(each))
    return History.merged(History.of(json.loads(text), "the model") for text in texts)


def history_of(model: nn.Module) -> History:
    """Gives every run of truetune that any part of the model is known to have been through."""
    histories = [stamped_history(model)]
    for module in model.modules():
        for config in (vars(module).get("peft_config") or {}).values():
            if stored := (config.auto_mapping or {}).get(CONFIG_KEY):
                histories.append(History.of(stored, "adapter_config.json"))
    for config in _configs(model):
        if stored := getattr(config, CONFIG_KEY, None):
            histories.append(History.of(stored, f"The config of {config.name_or_path}"))
    histories += [history_of_folder(folder) for folder in _folders(model)]
    return History.merged(histories)


def verify_sources(model: nn.Module) -> None:
    """Refuses a model from a private run's folder whose files have changed since."""
    for source in _sources(model):
        if (Path(source.name) / STATEMENT_FILE).is_file():
            verified_statement(Path(source.name))


def revision_of(name: str, model: nn.Module) -> str | None:
    """Gives a digest of a folder's weights, or else the model's commit, if that is known."""
    return weights_revision(Path(name)) if Path(name).is_dir() else loaded_commit(model, name)


def state_digest(model: nn.Module) -> str:
    """Hashes this rank's part of all that would be saved."""
    digest = hashlib.sha256()
    for name, tensor in model.state_dict().items():
        if isinstance(tensor, torch.Tensor):
            digest.update(name.encode())
            values = local_shard(tensor).detach().cpu().contiguous().view(-1)
            digest.update(values.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _configs(model: nn.Module) -> list[PreTrainedConfig]:
    """A script's own module may hold several pretrained models."""
    found = (vars(module).get("config") for module in model.modules())
    return list({id(each): each for each in found if isinstance(each, PreTrainedConfig)}.values())


def _sources(model: nn.Module) -> Iterator[ModelSource]:
    """A script's model may come from any commit in the cache, so each of those counts."""
    recorded = [source for source in recorded_sources(model) if source is not None]
    yield from recorded
    for name in dict.fromkeys(config.name_or_path for config in _configs(model)):
        if name and all(name != source.name for source in recorded):
            if Path(name).is_dir():
                yield ModelSource(name)
            yield from (ModelSource(name, commit) for commit in cached_commits(name))


def _folders(model: nn.Module) -> Iterator[Path]:
    for source in _sources(model):
        if source.commit is None:
            yield Path(source.name)
            continue
        # A model of format 1 has no history in its config, so these files are fetched.
        for file in (USAGE_FILE, STATEMENT_FILE):
            source.file(file)
        if config := source.file(CONFIG_NAME) or source.file(ADAPTER_CONFIG_NAME):
            yield config.parent
