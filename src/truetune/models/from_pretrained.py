"""Loads a config, a tokenizer and weights, and turns each way to fail into one clear message."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from truetune.backend.architectures import auto_map_of
from truetune.data.tokenization.image_encoder import ImageEncoder
from truetune.errors import InputError
from truetune.models.quantised import mark_stored_layers
from truetune.models.source import ModelSource, remote_class, untrusted
from truetune.tasks.base import Task


class LoadResult(NamedTuple):
    model: Any  # It is a peft model if stored adapters were loaded.
    new_weights: tuple[str, ...]  # The model's files lack these, so they are random.


def load_config(source: ModelSource) -> PreTrainedConfig:
    if source.file("config.json") is None:
        raise InputError(f"{source.name} holds no config.json, so it is not a model's folder.")
    with refusing(f"The config of {source.name}", source, "used"):
        return transformers.AutoConfig.from_pretrained(source.name, **_options_of(source))


def load_tokenizer(source: ModelSource, **options: Any) -> PreTrainedTokenizerBase:
    """The tokenizer gets a pad token from its vocabulary, so no embedding has to grow."""
    name = source.name
    with refusing(f"The tokenizer of {name}", source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            name, **_options_of(source), **options
        )
    # With no files to read, transformers builds a tokenizer of special tokens and says nothing.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise InputError(f"{name} has no tokenizer files. Save the tokenizer beside the model.")
    if tokenizer.pad_token is None:
        spare = tokenizer.eos_token or tokenizer.unk_token
        tokenizer.pad_token = spare or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def load_image_encoder(source: ModelSource) -> ImageEncoder:
    """Always with Pillow, so that the pixels do not depend on whether torchvision is installed."""
    with refusing(f"The image processor of {source.name}", source):
        auto, options = transformers.AutoImageProcessor, _options_of(source)
        return ImageEncoder(
            auto.from_pretrained(source.name, backend="pil", **options), source.name
        )


def load_model(
    source: ModelSource,
    config: PreTrainedConfig,
    task: Task,
    labels: Sequence[str] | None = None,
    attention: str | None = None,
    state_dict: dict[str, torch.Tensor] | None = None,
) -> LoadResult:
    """Loads the model for `task`, in fp32 on the CPU. A classifier gets one output for each label.

    `state_dict` stands in for the model's files.
    """
    model_class, configured = class_for(source, config, task), _configured(config, task, labels)
    may_replace_head = labels is not None or configured.num_labels != config.num_labels
    return load_as(model_class, source, configured, may_replace_head, attention, state_dict)


def load_as(
    model_class: Any,
    source: ModelSource,
    config: PreTrainedConfig,
    may_replace_head: bool,
    attention: str | None = None,
    state_dict: dict[str, torch.Tensor] | None = None,
) -> LoadResult:
    options: dict[str, Any] = {"attn_implementation": attention} if attention else {}
    options["config"] = _config_for(model_class, config)
    options |= {"dtype": torch.float32, "output_loading_info": True}
    options["use_kernels"] = False  # On a GPU, the default downloads code from the Hub.
    options["ignore_mismatched_sizes"] = may_replace_head
    with refusing(f"The weights of {source.name}"):
        if state_dict is None:
            options |= _options_of(source)
            model, report = model_class.from_pretrained(source.name, **options)
        else:
            model, report = model_class.from_pretrained(None, state_dict=state_dict, **options)
            _add_what_files_give(model, source)
            mark_stored_layers(model)
    resized = [entry[0] for entry in report["mismatched_keys"]]
    return LoadResult(model, tuple(sorted({*report["missing_keys"], *resized})))


def without_weights(
    source: ModelSource,
    config: PreTrainedConfig,
    task: Task,
    labels: Sequence[str] | None,
    attention: str | None,
) -> PreTrainedModel:
    """Builds the model from its config, for a device that holds no values."""
    model_class = class_for(source, config, task)
    config = _config_for(model_class, _configured(config, task, labels))
    options = {"attn_implementation": attention} if attention else {}
    with refusing(f"The model {config.name_or_path}"):
        return model_class._from_config(config, dtype=torch.float32, **options)


def class_for(source: ModelSource, config: PreTrainedConfig, task: Task) -> Any:
    """As in transformers, the model's own class is preferred only if its code is trusted."""
    stock = task.model_classes
    has_own = task.auto_class in auto_map_of(config)
    if has_own and (source.trust_remote_code or type(config) not in stock):
        with refusing(f"The code of {source.name}"):
            return remote_class(source, config, task.auto_class)
    if type(config) not in stock:
        raise InputError(f"{source.name} ({config.model_type}) has no {task.auto_class}.")
    found = stock[type(config)]
    return found[0] if isinstance(found, tuple) else found  # DeiT has a second, for distillation.


def _options_of(source: ModelSource) -> dict[str, Any]:
    """Trust is always stated, since transformers would otherwise ask on the terminal."""
    return {"revision": source.commit, "trust_remote_code": source.trust_remote_code}


def _configured(
    config: PreTrainedConfig, task: Task, labels: Sequence[str] | None
) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    task.configure(config, labels)
    return config


def _config_for(model_class: Any, config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    # A config file may name back ends that transformers would download from the Hub.
    if config._attn_implementation not in ("eager", "sdpa"):
        config._attn_implementation = None
    if config._experts_implementation not in ("eager", "grouped_mm", "batched_mm"):
        config._experts_implementation = None
    text_class = config.sub_configs.get("text_config")
    is_text_alone = text_class is not None and model_class.config_class is text_class
    return config.get_text_config() if is_text_alone else config


def _add_what_files_give(model: PreTrainedModel, source: ModelSource) -> None:
    model.name_or_path = model.config.name_or_path = source.name
    if model.can_generate():
        with suppress(OSError):  # The model has no such file.
            model.generation_config = transformers.GenerationConfig.from_pretrained(
                source.name, revision=source.commit or "main"
            )


def without_dropout(config: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        for key, value in list(vars(part).items()):
            if isinstance(value, float) and ("drop" in key or "jitter" in key):
                setattr(part, key, 0.0)
    return config


def position_limit(model: torch.nn.Module, config: PreTrainedConfig) -> int | None:
    """Gives the most tokens that the model has positions for, if it has a limit."""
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
def refusing(what: str, source: ModelSource | None = None, verb: str = "loaded") -> Iterator[None]:
    """Turns a library's error into an `InputError` that names `what`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # safetensors, tokenizers and a model's code each have their own.
        if source and not source.trust_remote_code and "trust_remote_code=True" in str(error):
            raise untrusted(source.name) from error
        cause = " ".join(str(error).strip().split("\n\n")[0].split()) or type(error).__name__
        raise InputError(f"{what} cannot be {verb}: {cause}") from error
