"""Read a config, a tokenizer and weights, turning each way to fail into one clear message."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from truetune.data.tokens import Task
from truetune.errors import InputError
from truetune.models.tasks import CLASSES_BY_CONFIG


@dataclass(frozen=True)
class Loaded:
    model: PreTrainedModel
    new_weights: tuple[str, ...]  # not in the model's files, so they start from random values


def is_adapter_folder(name: str) -> bool:
    return (Path(name) / "adapter_config.json").is_file()


def has_tokenizer_files(name: str) -> bool:
    """A model on the Hub is taken to."""
    return not Path(name).is_dir() or any(Path(name).glob("tokenizer*"))


def load_config(name: str) -> PreTrainedConfig:
    if Path(name).is_file():
        raise InputError(f"{name} is a file. Give the folder that holds the model's config.json.")
    if Path(name).is_dir() and not (Path(name) / "config.json").is_file():
        raise InputError(f"{name} holds no config.json, so it is not a model's folder.")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The Hub client, JSON and config validation each have their own.
        if Path(name).is_dir() or not isinstance(error, OSError):
            raise InputError(f"The config of {name} cannot be used: {_gist(error)}") from error
        raise InputError(
            f'The model "{name}" is not a folder, and could not be fetched from the Hugging Face '
            "Hub. Check the spelling and the connection; a gated model needs `hf auth login`."
        ) from error


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    """The model's tokenizer, with a pad token. No token is added, so no embedding has to grow."""
    with refusing(f"The tokenizer of {name}"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # With no files to read, transformers builds a tokenizer of special tokens and says nothing.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    if tokenizer.pad_token is None:
        spare = tokenizer.eos_token or tokenizer.unk_token
        tokenizer.pad_token = spare or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def load_model(
    name: str,
    config: PreTrainedConfig,
    task: Task,
    labels: Sequence[str] | None = None,
    attention: str | None = None,
    unread: dict[str, torch.Tensor] | None = None,
) -> Loaded:
    """The model for `task`, in fp32 on the CPU. A classifier gets one output for each label.

    `unread` stands in for the model's files.
    """
    model_class, config = _class_and_config(config, task, labels)
    options: dict[str, Any] = {"attn_implementation": attention} if attention else {}
    options |= {"config": config, "dtype": torch.float32, "output_loading_info": True}
    options["use_kernels"] = False  # On a GPU, the default downloads code from the Hub.
    options["ignore_mismatched_sizes"] = labels is not None  # a head with other classes is replaced
    with refusing(f"The weights of {name}"):
        if unread is None:
            model, report = model_class.from_pretrained(name, **options)
        else:
            model, report = model_class.from_pretrained(None, state_dict=unread, **options)
            _add_what_files_give(model, name)
    resized = [entry[0] for entry in report["mismatched_keys"]]
    return Loaded(model, tuple(sorted({*report["missing_keys"], *resized})))


def without_weights(
    config: PreTrainedConfig, task: Task, labels: Sequence[str] | None, attention: str | None
) -> PreTrainedModel:
    """For a device that holds no values."""
    model_class, config = _class_and_config(config, task, labels)
    options = {"attn_implementation": attention} if attention else {}
    with refusing(f"The model {config.name_or_path}"):
        return model_class._from_config(config, dtype=torch.float32, **options)


def _class_and_config(
    config: PreTrainedConfig, task: Task, labels: Sequence[str] | None
) -> tuple[Any, PreTrainedConfig]:
    config = copy.deepcopy(config)
    # A config file may name back ends that transformers would download from the Hub.
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    if config._experts_implementation not in ("eager", "grouped_mm", "batched_mm"):
        config._experts_implementation = None
    if labels is not None:
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = "single_label_classification"
    model_class = getattr(transformers, CLASSES_BY_CONFIG[task])[type(config)]
    is_text_alone = model_class.config_class is config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if is_text_alone else config


def _add_what_files_give(model: PreTrainedModel, name: str) -> None:
    model.name_or_path = model.config.name_or_path = name
    if model.can_generate():
        with suppress(OSError):  # the model has no such file
            model.generation_config = transformers.GenerationConfig.from_pretrained(name)


def without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key, value in list(vars(part).items()):
            if isinstance(value, float) and ("drop" in key or "jitter" in key):
                setattr(part, key, 0.0)
    return config


def position_limit(model: torch.nn.Module, config: PreTrainedConfig) -> int | None:
    """The most tokens that the model has positions for, if it has a limit."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(limit, int) or limit <= 0:
        return None
    for name, module in model.named_modules():
        # RoBERTa and its kin count positions from just after the pad token's id.
        reserved = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and reserved is not None:
            return int(limit - reserved - 1)
    return limit


@contextmanager
def refusing(subject: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # safetensors and tokenizers raise plain Exceptions
        raise InputError(f"{subject} cannot be loaded: {_gist(error)}") from error


def _gist(error: Exception) -> str:
    return " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
