"""Tells what a transformers model is from its class and its config."""

import re
from typing import Any

import peft
from torch import nn
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_HEADS_THAT_WRITE = ("CausalLM", "ConditionalGeneration", "Seq2SeqLM")
_HEAD_NAMES = {"MaskedLM": "masked language modelling", "CTC": "speech recognition"}


def unwrapped(model: nn.Module) -> Any:
    """The transformers model itself. Adapters sit inside its layers, so they still act."""
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


def auto_map_of(config: PreTrainedConfig) -> dict[str, Any]:
    """Maps each of transformers' auto classes to the model's own class."""
    return getattr(config, "auto_map", None) or {}


def predicts_next_token(model: object) -> bool:
    """Whether it is a causal language model, or derives from one."""
    names = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    return any(kind.__name__ in names for kind in type(model).__mro__)


def mixes_cached_rows(config: PreTrainedConfig) -> bool:
    """transformers' RWKV broadcasts each row's cached state over all the rows of a batch."""
    return config.model_type == "rwkv"


def is_among_experts(path: str) -> bool:
    """Takes a module's or a weight's path. transformers uses this name in every mixture."""
    return "experts" in path.split(".")


def is_classifier(config: PreTrainedConfig) -> bool:
    return any(name.endswith("ForSequenceClassification") for name in config.architectures or ())


def other_task(config: PreTrainedConfig, architecture: str | None = None) -> str | None:
    """In words, the task of a model whose head neither writes text nor chooses one class for it."""
    architecture = architecture or next(iter(config.architectures or ()), "")
    if not (found := re.search(r"For([A-Z]\w*)$", architecture)) or found[1] in _HEADS_THAT_WRITE:
        return None
    if found[1] != "SequenceClassification":
        return _HEAD_NAMES.get(found[1]) or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", found[1]).lower()
    if config.problem_type == "multi_label_classification":
        return "multi-label classification"
    return "regression" if config.problem_type == "regression" or config.num_labels == 1 else None
