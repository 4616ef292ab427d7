"""Writes a trained model so that plain transformers or peft loads it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import peft
from huggingface_hub import split_state_dict_into_shards_factory
from huggingface_hub.constants import SAFETENSORS_WEIGHTS_FILE_PATTERN
from safetensors.torch import save_file, save_model
from torch import nn
from transformers import AutoConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import ADAPTER_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from truetune.backend.architectures import auto_map_of, unwrapped
from truetune.backend.parameters import is_sharded, trainable
from truetune.data.reading.table import Table
from truetune.distributed.mesh import full_tensor
from truetune.errors import InputError
from truetune.models.quantised import count_weights
from truetune.models.source import has_remote_code, loaded_commit
from truetune.privacy.release_files import USAGE_FILE
from truetune.storage import read_versioned, write_atomically
from truetune.tasks.base import Task
from truetune.tasks.registry import task_named

# Under this key of `auto_mapping`, adapters with no `TaskInfo` describe their base model's head.
HEAD_KEY = "truetune_head"
_TASK_INFO_VERSION = 2
_FILE_BYTES = 1 << 27
_UNTRUSTED: dict[str, Any] = {"trust_remote_code": False}


@dataclass(frozen=True)
class Reference:
    """Says what a model's rewards were measured from."""

    model: str | None  # None if a script loaded it, and may have changed it since
    in_4bit: bool
    beta: float | None


@dataclass(frozen=True)
class TaskInfo:
    """Holds what it takes to put a prompt to the model as training did."""

    task: Task
    kind: str  # It is the kind of the records, or of each answer of a preference.
    max_length: int
    labels: tuple[str, ...] | None = None
    base_in_4bit: bool = False  # The adapters were trained on weights rounded to NF4.
    input_column: str | None = None  # that the model was given, if it is known
    reads_context: bool | None = None  # A record's "input" or "context" followed its prompt.
    table: Table | None = None  # of a model that writes synthetic rows
    label_counts: dict[str, float] | None = None  # Its rows have this mix.
    reference: Reference | None = None  # of preference tuning


def save_pretrained(
    model: nn.Module, tokenizer: Any, task_info: TaskInfo | None, to: Path | None
) -> None:
    """Writes the weights (only the adapters, with LoRA), the tokenizer and `task_info` into `to`.

    If the model is sharded, the other ranks call this too, with None.
    """
    inner = unwrapped(model)
    is_stock = isinstance(inner, PreTrainedModel)
    if task_info and is_stock and task_info.task.foreign_head(inner.config, type(inner).__name__):
        task_info = None  # A classifier learns its problem type only from its first labels.
    if isinstance(model, peft.PeftModel):
        _save_adapters(model, to)
        if to is not None and task_info is None and is_stock:
            _describe_head(inner, to / ADAPTER_CONFIG_NAME)
    else:
        _save_whole(model, to)
    if to is not None and tokenizer is not None:
        tokenizer.save_pretrained(to)
    if to is not None and task_info is not None:
        stored: dict[str, Any] = {"format_version": _TASK_INFO_VERSION, **vars(task_info)}
        stored |= {name: asdict(part) for name in ("table", "reference") if (part := stored[name])}
        stored["task"] = task_info.task.name
        write_atomically(to / USAGE_FILE, json.dumps(stored, indent=2))


@contextmanager
def keeping_configs(model: nn.Module) -> Iterator[None]:
    """Undoes what `save_pretrained` sets for generation, since training is still to come."""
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


def _save_whole(model: nn.Module, to: Path | None) -> None:
    if isinstance(model, PreTrainedModel) and model.can_generate():
        # Many published fine-tunes were saved with it off.
        model.config.get_text_config().use_cache = model.generation_config.use_cache = True
    if is_sharded(model):
        _save_sharded(model, to)
    elif to is not None and isinstance(model, PreTrainedModel):
        model.save_pretrained(to)
    elif to is not None:
        save_model(model, str(to / SAFE_WEIGHTS_NAME), {"format": "pt"})


def _save_adapters(model: peft.PeftModel, to: Path | None) -> None:
    # Rows that a user added to the vocabulary are in no base model, so they must be saved too.
    tables = _grown_tables(model.get_base_model())
    weights = model.named_parameters()  # A private head is saved, though it is frozen.
    saved = trainable(model) | {n: w for n, w in weights if w in tables or "modules_to_save" in n}
    gathered = {name: full_tensor(weight).cpu() for name, weight in saved.items()}
    if to is not None:
        state = model.state_dict() | gathered
        model.save_pretrained(str(to), save_embedding_layers=bool(tables), state_dict=state)
        (to / "README.md").unlink(missing_ok=True)  # peft's blank card would replace the user's.


def _describe_head(model: PreTrainedModel, path: Path) -> None:
    if not path.is_file():  # Adapters that have a name are saved in a subfolder.
        return
    head = {
        "architecture": type(model).__name__,
        "labels": [label for _, label in sorted((model.config.id2label or {}).items())],
        "problem_type": model.config.problem_type,
        "in_4bit": count_weights(model)[1] > 0,
    }
    config = json.loads(path.read_bytes())
    config["auto_mapping"] = (config.get("auto_mapping") or {}) | {HEAD_KEY: head}
    write_atomically(path, json.dumps(config, indent=2, sort_keys=True))


def _grown_tables(model: Any) -> set[nn.Parameter]:
    try:  # The model was loaded from these files, so the Hub need not be asked.
        name, has_code = model.name_or_path, "AutoConfig" in auto_map_of(model.config)
        # The config's class is loaded already, so no further code has to be trusted.
        reader, trust = (type(model.config), {}) if has_code else (AutoConfig, _UNTRUSTED)
        stored = reader.from_pretrained(
            name, revision=loaded_commit(model, name), local_files_only=True, **trust
        )
        if stored.get_text_config().vocab_size == model.config.get_text_config().vocab_size:
            return set()
    except (OSError, ValueError, AttributeError):
        return set()
    layers = model.get_input_embeddings(), model.get_output_embeddings()
    return {weight for layer in layers if layer is not None for weight in layer.parameters()}


def _save_sharded(model: nn.Module, to: Path | None) -> None:
    """The first rank holds one file's weights at a time. Tied weights are written once."""
    first_names = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name in first_names}
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern=SAFETENSORS_WEIGHTS_FILE_PATTERN,
        max_shard_size=_FILE_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        gathered = ((name, full_tensor(tensors[name])) for name in names)
        part = {name: tensor.cpu().contiguous() for name, tensor in gathered if to is not None}
        if to is not None:
            save_file(part, to / file, {"format": "pt"})
    if to is None:
        return
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_atomically(to / SAFE_WEIGHTS_INDEX_NAME, json.dumps(index, indent=2))
    if not isinstance(model, PreTrainedModel):
        return
    model.config.architectures = [type(model).__name__]
    if has_remote_code(model):
        custom_object_save(model, to, config=model.config)  # type: ignore[arg-type]
    model.config.save_pretrained(to)
    if model.can_generate():
        model.generation_config.save_pretrained(to)


def read_task_info(folder: Path) -> TaskInfo | None:
    """Gives None for a model that truetune did not write."""
    path = folder / USAGE_FILE
    if not path.is_file():
        return None
    stored = read_versioned(path, _TASK_INFO_VERSION)
    try:
        labels = tuple(stored["labels"]) if stored["labels"] else None
        table, counts = stored.get("table"), stored.get("label_counts")
        return TaskInfo(
            task_named(stored["task"]),
            stored["kind"],
            int(stored["max_length"]),
            labels,
            bool(stored["base_in_4bit"]),
            str(column) if (column := stored.get("input_column")) else None,
            None if (reads := stored.get("reads_context")) is None else bool(reads),
            table=table and Table(tuple(table["names"]), table["text"], table["label"]),
            label_counts=counts and {label: float(counts[label]) for label in labels or ()},
            reference=Reference(**stored["reference"]) if stored.get("reference") else None,
        )
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or train again.") from error
