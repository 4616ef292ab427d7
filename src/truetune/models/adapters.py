"""Chooses the weights to train: LoRA adapters, which peft adds, or the biases alone."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import peft
import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from truetune.errors import InputError
from truetune.models.source import loaded_commit
from truetune.settings.groups import LoraSettings, Precision
from truetune.tasks.base import Task

_EVERY_LINEAR = ("all-linear",)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def add_adapters(
    model: PreTrainedModel, task: Task, lora: LoraSettings, new_weights: Sequence[str]
) -> peft.PeftModel:
    """Freezes the model and adds adapters. A classifier's head and any new layer stay trainable."""
    targets, kept = lora.lora_target_modules, lora.lora_modules_to_save or ()
    if targets != _EVERY_LINEAR:
        _require_layers(model, targets, "--lora_target_modules")
    _require_layers(model, kept, "--lora_modules_to_save")
    for name in lora.lora_target_parameters or ():
        if not any(f".{path}".endswith(f".{name}") for path, _ in model.named_parameters()):
            raise InputError(f'--lora_target_parameters: the model has no weight named "{name}".')
    whole = trained_in_full(model, task, kept, new_weights)
    if targets == _EVERY_LINEAR:
        targets = _convolutions_for_lack_of_linear_layers(model, whole) or targets
    config = peft.LoraConfig(
        task_type=task.peft_type,
        r=lora.lora_r,
        lora_alpha=lora.lora_alpha,
        lora_dropout=lora.lora_dropout,
        target_modules=targets[0] if targets == _EVERY_LINEAR else list(targets),
        target_parameters=list(lora.lora_target_parameters or ()) or None,
        modules_to_save=whole or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
    )
    try:
        adapted = peft.get_peft_model(model, config)
    except (ValueError, TypeError) as error:
        reason = " ".join(str(error).split())
        if "is not supported" in reason:  # peft's own wording prints the whole block.
            reason = "name single layers, not the blocks that hold them"
        raise InputError(f"LoRA cannot be added to {' '.join(targets)}: {reason}") from error
    assert isinstance(adapted, peft.PeftModel)
    if targets == _EVERY_LINEAR and whole:  # peft lists the head too, though it adapts none of it.
        paths = [f".{path}" for path, each in model.named_modules() if hasattr(each, "base_layer")]
        stored: Any = adapted.active_peft_config
        stored.target_modules = {
            name for name in stored.target_modules if any(p.endswith(f".{name}") for p in paths)
        }
    return adapted


def _convolutions_for_lack_of_linear_layers(model: nn.Module, whole: list[str]) -> tuple[str, ...]:
    """A ResNet's only linear layer is its head. peft cannot merge a grouped convolution."""
    inside = tuple(f"{name}." for name in whole)
    body = {n: layer for n, layer in model.named_modules() if not f"{n}.".startswith(inside)}
    if any(isinstance(layer, nn.Linear | Conv1D) for layer in body.values()):
        return ()
    return tuple(n for n, each in body.items() if isinstance(each, nn.Conv2d) and each.groups == 1)


def apply_peft_config(model: PreTrainedModel, config: Any, new_weights: Sequence[str]) -> Any:
    """Adds a script's own adapters. As in `trained_in_full`, any new layer is saved with them."""
    if new_weights and hasattr(config, "modules_to_save"):
        layers = {*(config.modules_to_save or ()), *(n.rpartition(".")[0] for n in new_weights)}
        if config.task_type == "SEQ_CLS":  # peft saves the head, and cannot load a layer inside it.
            layers = {name for name in layers if not name.startswith(("classifier.", "score."))}
        config = replace(config, modules_to_save=sorted(layers))
    return peft.get_peft_model(model, config)


def turn_dropout_off(model: nn.Module) -> None:
    """This also reaches adapters, whose dropout is not in the model's config."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0


def pin_base_model(model: nn.Module) -> None:
    """Makes saved adapters name their base by its full path, or with its commit on the Hub."""
    if not isinstance(model, peft.PeftModel):
        return
    for key, config in list(model.peft_config.items()):
        name = str(config.base_model_name_or_path or "")
        # A script may give the same config to its next model.
        config = model.peft_config[key] = copy.copy(config)
        if name and Path(name).is_dir():
            config.base_model_name_or_path = str(Path(name).resolve())
        elif name:
            config.revision = loaded_commit(model, name) or config.revision


def trained_in_full(
    model: PreTrainedModel, task: Task, asked: Sequence[str], new_weights: Sequence[str]
) -> list[str]:
    """New layers must be saved, or whoever loads the adapters would get other random values."""
    layers = {*asked, *(name.rpartition(".")[0] for name in new_weights)}
    if not task.generates:
        layers |= {
            name
            for name, child in model.named_children()
            if name != model.base_model_prefix
            and not isinstance(child, PreTrainedModel)  # CLIP's body has another name.
            and list(child.parameters())
        }
    # peft cannot load back a saved layer that lies inside another.
    return sorted(name for name in layers if not any(name.startswith(f"{o}.") for o in layers))


def _require_layers(model: nn.Module, wanted: Sequence[str], flag: str) -> None:
    """peft is content if any one name matches, which lets a typo in the others pass."""
    paths = [f".{path}" for path, _ in model.named_modules()]
    for name in wanted:
        if not name or not any(path.endswith(f".{name}") for path in paths):
            linear = {
                path.rpartition(".")[2]
                for path, module in model.named_modules()
                if isinstance(module, nn.Linear | Conv1D)
            }
            raise InputError(
                f'{flag}: the model has no layer named "{name}". '
                f"Its linear layers are: {', '.join(sorted(linear))}."
            )


def freeze_all_but_biases(model: PreTrainedModel, task: Task, new_weights: Sequence[str]) -> None:
    """A classifier's head and any new layer stay trainable too."""
    layers = tuple(f"{name}." for name in trained_in_full(model, task, (), new_weights))
    pretrained = {n: w for n, w in model.named_parameters() if not n.startswith(layers)}
    frozen = [weight for name, weight in pretrained.items() if not name.endswith("bias")]
    if len(frozen) == len(pretrained):
        raise InputError(f"--bias_only: {type(model).__name__} has no biases. Try --use_peft.")
    for weight in frozen:
        weight.requires_grad_(False)


def upcast_frozen_weights(model: nn.Module, precision: Precision) -> None:
    """Converts the half-precision weights that neither peft nor autocast bridges to fp32.

    peft casts an adapter's input, but not that of a layer which it trains in full. A CPU's autocast
    does not cast the weights of a norm layer, which may get fp32 from a trained layer before it.
    """
    modules = list(model.modules())
    trained = [each.modules_to_save for each in modules if isinstance(each, ModulesToSaveWrapper)]
    if precision != "fp32":
        modules = [module for module in modules if isinstance(module, _NORMS)]
    elif not any(w.dtype is torch.float32 for layer in trained for w in layer.parameters()):
        return
    for weight in (each for module in modules for each in module.parameters(recurse=False)):
        # bitsandbytes' own parameters may hold packed codes under these dtypes.
        if type(weight) is nn.Parameter and weight.dtype in (torch.float16, torch.bfloat16):
            weight.data = weight.data.float()
