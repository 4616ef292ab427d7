"""The options that Trainer's `model`, `peft_config` and `model_init_kwargs` stand for."""

from pathlib import Path
from typing import Any

import peft
from torch import nn

from truetune.compat.trainer.arguments import field_of
from truetune.errors import InputError
from truetune.training.terminal import Say

_LOADED_OUR_WAY = ("dtype", "torch_dtype", "device_map", "low_cpu_mem_usage", "use_cache")


def _name_of(model: Any) -> str:
    if isinstance(model, str | Path):
        return str(model)
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a name or a torch.nn.Module, not {type(model).__name__}.")
    return str(getattr(model, "name_or_path", "") or type(model).__name__)


def implied_options(
    model: Any, arguments: Any, peft_config: Any, quantisation: Any, say: Say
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
    loading = dict(field_of(arguments, "model_init_kwargs") or {})
    loading |= {"quantization_config": quantisation} if quantisation else {}
    if loading and isinstance(model, nn.Module):
        say(f"No effect, since the model is loaded already: {', '.join(loading)}.")
        return options
    return options | _loading_options(loading, say)


def _loading_options(loading: dict[str, Any], say: Say) -> dict[str, Any]:
    options = {}
    if attention := loading.pop("attn_implementation", None):
        options["attn_implementation"] = attention
    if (quantisation := loading.pop("quantization_config", None)) is not None:
        if not getattr(quantisation, "load_in_4bit", False):
            raise InputError("quantization_config must be a BitsAndBytesConfig with load_in_4bit.")
        say("4-bit weights are always NF4 with fp32 scales, and compute as the run does.")
        options["load_in_4bit"] = True
    if idle := [name for name in _LOADED_OUR_WAY if loading.pop(name, None) is not None]:
        say(
            f"No effect, since weights are loaded in fp32 on each rank's device: {', '.join(idle)}."
        )
    if unknown := loading.keys() - {"num_labels", "id2label"}:
        raise InputError(f"model_init_kwargs cannot hold {min(unknown)}. Load the model yourself.")
    return options
