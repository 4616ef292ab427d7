"""The options that Trainer's `model`, `peft_config` and `model_init_kwargs` stand for."""

from pathlib import Path
from typing import Any

import peft
import torch
from torch import nn
from transformers.utils import ADAPTER_CONFIG_NAME

from truetune.compat.trainer.arguments import field_of
from truetune.errors import InputError
from truetune.training.terminal import Log

_AS_THE_FLAG = ("attn_implementation", "revision", "trust_remote_code")
_LOADED_OUR_WAY = ("dtype", "torch_dtype", "device_map", "low_cpu_mem_usage", "use_cache")


def _name_of(model: Any) -> str:
    if isinstance(model, str | Path):
        return str(model)
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a name or a torch.nn.Module, not {type(model).__name__}.")
    return str(getattr(model, "name_or_path", "") or type(model).__name__)


def implied_options(
    model: Any, arguments: Any, peft_config: Any, quantisation: Any, log: Log
) -> dict[str, Any]:
    options: dict[str, Any] = {"model_name_or_path": _name_of(model)}
    if isinstance(model, peft.PeftModel):
        if peft_config is not None:
            raise InputError("The model has adapters already. Leave out peft_config.")
        peft_config = model.active_peft_config
    if peft_config is not None:
        lora = {"lora_r": getattr(peft_config, "r", 0)}
        lora["lora_alpha"] = getattr(peft_config, "lora_alpha", 0)
        options |= {"use_peft": True} | {name: value for name, value in lora.items() if value}
    elif not isinstance(model, nn.Module) and (Path(model) / ADAPTER_CONFIG_NAME).is_file():
        options["use_peft"] = True
    given = field_of(arguments, "model_init_kwargs") or {}
    loading = {name: value for name, value in given.items() if not _is_as_usual(name, value)}
    loading |= {"quantization_config": quantisation} if quantisation else {}
    if loading and isinstance(model, nn.Module):
        log(f"No effect, since the model is loaded already: {', '.join(loading)}.")
        return options
    return options | _loading_options(loading, log)


def _is_as_usual(name: str, value: Any) -> bool:
    """Scripts pass on every option that they have, also those that nobody has set."""
    if name in ("dtype", "torch_dtype") and value in ("float32", torch.float32):
        return True
    is_off = value is False and name in ("trust_remote_code", "use_cache", "use_kernels")
    return value is None or is_off or (name, value) == ("revision", "main")


def _loading_options(loading: dict[str, Any], log: Log) -> dict[str, Any]:
    options = {name: loading.pop(name) for name in _AS_THE_FLAG if name in loading}
    if (quantisation := loading.pop("quantization_config", None)) is not None:
        if not getattr(quantisation, "load_in_4bit", False):
            raise InputError("quantization_config must be a BitsAndBytesConfig with load_in_4bit.")
        log("4-bit weights are always NF4 with fp32 scales, and compute as the run does.")
        options["load_in_4bit"] = True
    if idle := [name for name in _LOADED_OUR_WAY if loading.pop(name, None) is not None]:
        log(
            f"No effect, since weights are loaded in fp32 on each rank's device: {', '.join(idle)}."
        )
    if unknown := loading.keys() - {"num_labels", "id2label"}:
        raise InputError(f"model_init_kwargs cannot hold {min(unknown)}. Load the model yourself.")
    return options
