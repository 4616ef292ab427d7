"""Write a trained model so that plain transformers or peft loads it, and read it back."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import peft
from safetensors.torch import save_file, save_model
from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from truetune.data.tokens import Task
from truetune.errors import InputError
from truetune.gradients.gathered import is_sharded
from truetune.gradients.passes import trainable
from truetune.models.tasks import TASK_NAMES
from truetune.privacy.release import USAGE_FILE
from truetune.ranks.layout import whole
from truetune.storage import read_versioned, write_atomically

_USAGE_VERSION = 2
_FILE_BYTES = 1 << 27


@dataclass(frozen=True)
class Usage:
    """What it takes to put a prompt to the model as training did."""

    task: Task
    kind: str  # of the records: "text", "pairs", "labelled" or "chat"
    max_length: int
    labels: tuple[str, ...] | None = None
    base_in_4bit: bool = False  # the adapters were trained on weights rounded to NF4


def export(model: nn.Module, tokenizer: Any, usage: Usage | None, to: Path | None) -> None:
    """Write the weights (only the adapters, with LoRA), the tokenizer and `usage` into `to`.

    If the model is sharded, the other ranks call this too, with None.
    """
    if isinstance(model, peft.PeftModel):
        _export_adapters(model, to)
    else:
        _export_whole(model, to)
    if to is not None and tokenizer is not None:
        tokenizer.save_pretrained(to)
    if to is not None and usage is not None:
        stored = {"format_version": _USAGE_VERSION, **asdict(usage)}
        write_atomically(to / USAGE_FILE, json.dumps(stored, indent=2))


@contextmanager
def keeping_configs(model: nn.Module) -> Iterator[None]:
    """Undoes what `export` sets for generation, since training is still to come."""
    configs = []
    if isinstance(model, PreTrainedModel) and model.can_generate():
        configs = [model.config.get_text_config(), model.generation_config]
    before = [dict(vars(config)) for config in configs]
    try:
        yield
    finally:
        for config, values in zip(configs, before, strict=True):
            vars(config).clear()
            vars(config).update(values)


def _export_whole(model: nn.Module, to: Path | None) -> None:
    if isinstance(model, PreTrainedModel) and model.can_generate():
        # Many published fine-tunes were saved with it off.
        model.config.get_text_config().use_cache = model.generation_config.use_cache = True
    if is_sharded(model):
        _export_in_parts(model, to)
    elif to is not None and isinstance(model, PreTrainedModel):
        model.save_pretrained(to)
    elif to is not None:
        save_model(model, str(to / SAFE_WEIGHTS_NAME), {"format": "pt"})


def _export_adapters(model: peft.PeftModel, to: Path | None) -> None:
    # Rows that a user added to the vocabulary are in no base model, so they must be saved too.
    tables = _grown_tables(model.get_base_model())
    saved = trainable(model) | {n: w for n, w in model.named_parameters() if w in tables}
    gathered = {name: whole(weight).cpu() for name, weight in saved.items()}
    if to is not None:
        weights = model.state_dict() | gathered
        model.save_pretrained(str(to), save_embedding_layers=bool(tables), state_dict=weights)
        (to / "README.md").unlink(missing_ok=True)  # peft's blank form would replace the user's


def _grown_tables(model: Any) -> set[nn.Parameter]:
    try:  # the model was loaded from these files, so the Hub need not be asked
        stored = AutoConfig.from_pretrained(model.name_or_path, local_files_only=True)
        if stored.get_text_config().vocab_size == model.config.get_text_config().vocab_size:
            return set()
    except (OSError, ValueError, AttributeError):
        return set()
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {weight for layer in layers if layer is not None for weight in layer.parameters()}


def _export_in_parts(model: nn.Module, to: Path | None) -> None:
    """The first rank holds one file's weights at a time. Tied weights are written once."""
    first_names = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name in first_names}
    files: list[list[str]] = [[]]
    for name in tensors:
        if sum(tensors[other].nbytes for other in files[-1]) >= _FILE_BYTES:
            files.append([])
        files[-1].append(name)
    places: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        gathered = ((name, whole(tensors[name])) for name in names)
        part = {name: tensor.cpu().contiguous() for name, tensor in gathered if to is not None}
        file = (
            f"model-{number:05}-of-{len(files):05}.safetensors" if files[1:] else SAFE_WEIGHTS_NAME
        )
        places |= dict.fromkeys(names, file)
        if to is not None:
            save_file(part, to / file, {"format": "pt"})
    if to is None:
        return
    if files[1:]:
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        write_atomically(to / SAFE_WEIGHTS_INDEX_NAME, json.dumps(index, indent=2))
    if not isinstance(model, PreTrainedModel):
        return
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(to)
    if model.can_generate():
        model.generation_config.save_pretrained(to)


def read_usage(folder: Path) -> Usage | None:
    """None for a model that truetune did not write."""
    path = folder / USAGE_FILE
    if not path.is_file():
        return None
    stored = read_versioned(path, _USAGE_VERSION)
    try:
        labels = tuple(stored["labels"]) if stored["labels"] else None
        if stored["task"] not in TASK_NAMES:
            raise ValueError(f"unknown task {stored['task']}")
        return Usage(
            stored["task"],
            stored["kind"],
            int(stored["max_length"]),
            labels,
            bool(stored["base_in_4bit"]),
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or train again.") from error
