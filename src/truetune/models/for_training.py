"""Makes a model ready to train. `set_up_model` gives the order of the steps."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from truetune.backend.architectures import auto_map_of, is_classifier, unwrapped
from truetune.console import listed
from truetune.distributed.mesh import Mesh
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.gradients.preconditions import disable_hub_kernels
from truetune.models.adapters import (
    add_adapters,
    apply_peft_config,
    freeze_all_but_biases,
    pin_base_model,
    turn_dropout_off,
    upcast_frozen_weights,
)
from truetune.models.from_pretrained import (
    LoadResult,
    class_for,
    load_model,
    without_dropout,
    without_weights,
)
from truetune.models.fsdp import apply_fsdp
from truetune.models.half_weights import round_frozen_weights
from truetune.models.head import (
    head_layers,
    set_dense_layer,
    set_pooling_layer,
    was_trained_to_pool,
    with_pooling_layer,
)
from truetune.models.lazy_weights import materialize
from truetune.models.objectives.preference_loss import PreferenceLosses
from truetune.models.objectives.task_loss import TaskLosses, balancing_weight, with_head
from truetune.models.padding import without_needless_mask
from truetune.models.quantised import quantise
from truetune.models.source import has_remote_code
from truetune.models.stored_model import StoredModel
from truetune.settings.groups import ModelSettings
from truetune.settings.train import RunSettings
from truetune.tasks.base import Task
from truetune.tasks.registry import task_of


@dataclass(frozen=True)
class ModelSpec:
    """What is known of a model before its weights are read."""

    stored: StoredModel
    tokenizer: Any  # It may be None in a plan.
    task: Task
    has_weights: bool = True  # A plan builds the model from its config alone.

    @property
    def config(self) -> PreTrainedConfig:
        return self.stored.config

    @classmethod
    def read(
        cls, asked: ModelSettings, kind_of_records: str, ranks: Ranks, task: Task | None = None
    ) -> "ModelSpec":
        """A collective. `task` is the one that --task names."""
        if asked.trust_remote_code and ranks.world_size > 1:
            # transformers copies the code to a cache, and another rank could import half a file.
            alone = Ranks(is_simulated=ranks.is_simulated)
            ranks.on_first(lambda: cls.read(asked, kind_of_records, alone, task).has_weights)
        stored, has_weights = StoredModel.of(asked), not ranks.is_simulated
        task = task_of(stored.config, kind_of_records, stored.name, task)
        _require_adapters_for(task, stored)
        class_for(stored.base, stored.config, task)  # Code that cannot run is refused early.
        try:
            return cls(stored, stored.tokenizer(task), task, has_weights)
        except InputError:
            folder = Path(stored.name)  # Hub models are assumed to have a tokenizer.
            may_lack_it = folder.is_dir() and not has_weights and not task.reads_images
            if not may_lack_it or any(folder.glob("tokenizer*")):
                raise
            return cls(stored, None, task, has_weights)


def _require_adapters_for(task: Task, stored: StoredModel) -> None:
    if stored.adapters is None:
        return
    # A head for a number, or for several labels, has the same layers as any classifier's.
    is_foreign = task.foreign_head(stored.config) and not is_classifier(stored.config)
    has_other_head = stored.adapters.head and is_foreign
    if has_other_head or stored.adapters.config.task_type not in (None, task.peft_type):
        raise InputError(
            f"The adapters in {stored.name} were trained for another task than these records' "
            f"({task.title}). Merge them with `truetune export`, and give the result."
        )


def set_up_model(
    spec: ModelSpec,
    labels: Sequence[str] | None,
    settings: RunSettings,
    mesh: Mesh,
    log: Callable[[str], None],
) -> tuple[nn.Module, TaskLosses]:
    """Loads, adds adapters, quantises, checkpoints and shards. The optimizer comes afterwards."""
    asked, task = settings.model, spec.task
    with torch.device("meta") if mesh.ranks.is_simulated else nullcontext():
        model = load_with_adapters(spec, labels, settings, log)
        balancing = balancing_weight(unwrapped(model), asked.router_aux_loss_coef)
        _require_usual_inputs(unwrapped(model), task, spec.stored.name)
    # Without adapters the frozen weights are saved too. NF4 is made from the stored values.
    if isinstance(model, PeftModel) and not asked.load_in_4bit:
        round_frozen_weights(model, asked.precision)
    make_ready(model, settings, mesh, log)
    if settings.lora.use_peft and not settings.privacy.enabled and _freeze_batch_norms(model):
        log("BatchNorm's statistics are frozen, since adapters are saved without them.")
    losses_of = TaskLosses(task, asked.precision, balancing, asked.load_in_4bit)
    if not mesh.ranks.is_simulated:
        losses_of = with_head(without_needless_mask(losses_of, model, mesh.ranks), model)
    if task.needs_reference:
        if asked.disable_dropout and spec.stored.adapters:
            turn_dropout_off(model)
        losses_of = PreferenceLosses.of(losses_of, settings.recipe.beta)
    return model.train(), losses_of


def load_with_adapters(
    spec: ModelSpec,
    labels: Sequence[str] | None,
    settings: RunSettings,
    log: Callable[[str], None],
    peft_config: Any = None,
) -> nn.Module:
    """Loads the model with its stored adapters, or `peft_config`'s, or those of `settings`.

    Weights that will be sharded, quantised or rounded stay in their files until `make_ready`.
    `settings` should have been through `StoredModel.applied_to`.
    """
    recipe, fixed = settings.recipe, list[nn.Module]()
    # Adapters are loaded onto the base model, which has no further layer.
    pools = recipe.private_head and not settings.lora.use_peft and spec.task.pools
    pools = pools and was_trained_to_pool(spec.stored.base, spec.config)
    config = with_pooling_layer(spec.config) if pools else spec.config
    model, new_weights = _load(spec, config, labels, settings, log)
    if pools:
        log("The model was trained to average its tokens, so one more layer is added to do that.")
        fixed.append(set_pooling_layer(model))
    if recipe.private_head and (dense := set_dense_layer(model)):
        new_weights = (*new_weights, f"{dense}.weight")
    if spec.stored.adapters is not None:
        if peft_config is not None:
            log("No effect, since the stored adapters keep their own config: peft_config.")
    elif peft_config is not None:
        model = apply_peft_config(model, peft_config, new_weights)
    elif settings.lora.use_peft:
        model = add_adapters(model, spec.task, settings.lora, new_weights)
    elif settings.model.bias_only:
        freeze_all_but_biases(model, spec.task, new_weights)
    if recipe.private_head:
        fixed += head_layers(model)
    if recipe.freeze_embeddings:
        tables = ((n, each) for n, each in model.named_modules() if isinstance(each, nn.Embedding))
        fixed += [each for name, each in tables if "modules_to_save" not in name]
    for module in fixed:
        module.requires_grad_(False)
    return model


def _load(
    spec: ModelSpec,
    config: PreTrainedConfig,
    labels: Sequence[str] | None,
    settings: RunSettings,
    log: Callable[[str], None],
) -> LoadResult:
    asked, task, stored = settings.model, spec.task, spec.stored
    config = without_dropout(config) if asked.disable_dropout else config
    how, adapters = (stored.base, config, task, labels, asked.attn_implementation), stored.adapters
    if not spec.has_weights:
        stored.record_on(model := without_weights(*how))
        return LoadResult(adapters.added_without_weights(model) if adapters else model, ())
    in_parts = settings.distributed.sharding or asked.load_in_4bit or stored.quant_type
    is_rounded = settings.lora.use_peft and asked.precision != "fp32"
    state_dict = stored.lazy_state_dict() if in_parts or is_rounded else None
    if in_parts and state_dict is None:
        log(f"{stored.base.name} has no safetensors files, so each rank loads all of it first.")
    loaded = load_model(*how, state_dict)
    stored.record_on(model := loaded.model)
    if task.auto_class in auto_map_of(config) and not asked.trust_remote_code:
        log(
            f"{stored.name} has its own code, which only --trust_remote_code runs. "
            f"transformers' {type(model).__name__} is used in its place."
        )
    task.fit_to_tokenizer(model, spec.tokenizer)
    if adapters is None:
        if loaded.new_weights and not settings.recipe.private_head:
            log(f"New weights, which start from random values: {listed(loaded.new_weights)}.")
        return loaded
    classes = stored.task_info.labels if stored.task_info else adapters.head.get("labels")
    if replaces_head := bool(labels and classes and len(labels) != len(classes)):
        log(f"The adapters in {stored.name} had other classes, so the output layer starts anew.")
    return LoadResult(adapters.added_to(model, loaded.new_weights, replaces_head), ())


def _require_usual_inputs(model: nn.Module, task: Task, name: str) -> None:
    parameters = inspect.signature(model.forward).parameters
    if not has_remote_code(model) or any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        return
    wanted = ["pixel_values"] if task.reads_images else ["input_ids", "attention_mask"]
    if "Classification" not in type(model).__name__:
        wanted.append("use_cache")
    if missing := [each for each in wanted if each not in parameters]:
        raise InputError(
            f"{name}: {type(model).__name__}.forward does not take {missing[0]}. Add that "
            "argument, or train the model with truetune.Trainer."
        )


def make_ready(
    model: nn.Module, settings: RunSettings, mesh: Mesh, log: Callable[[str], None]
) -> None:
    """Takes the steps that follow the adapters, for the command line and Trainer alike."""
    disable_hub_kernels(model)
    if settings.privacy.enabled and (count := _freeze_batch_norms(model)):
        log(
            f"BatchNorm's statistics are frozen, in {count:,} of the model's layers: they would "
            "mix the examples of a batch, and learn from them without noise."
        )
    _gather_from_devices(model, log)
    pin_base_model(model)
    upcast_frozen_weights(model, settings.model.precision)
    if settings.model.load_in_4bit:
        quantise(model, mesh.ranks.device)
    if settings.model.gradient_checkpointing:
        _checkpoint(unwrapped(model))
    if not mesh.ranks.is_simulated:
        if sharding := settings.distributed.sharding:
            apply_fsdp(model, mesh, sharding, settings.privacy.enabled, settings.model.precision)
        else:
            materialize(model)
            model.to(mesh.ranks.device)


def _gather_from_devices(model: nn.Module, log: Callable[[str], None]) -> None:
    """Undoes `device_map="auto"`, whose hooks would move each layer's inputs to its old device."""
    inner = unwrapped(model)
    places = {str(place) for place in getattr(inner, "hf_device_map", {}).values()}
    if len(places) < 2:
        return
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError(
            "device_map has offloaded some of the model's weights, which cannot be trained so. "
            "Load it without device_map, and use fsdp or 4 bits if it does not fit one GPU."
        )
    from accelerate.hooks import remove_hook_from_module  # transformers needed it for the map.

    remove_hook_from_module(inner, recurse=True)
    del inner.hf_device_map
    log("device_map has no effect: each process trains on one device. To use several, give fsdp.")


def _freeze_batch_norms(model: nn.Module) -> int:
    """Keeps them in eval mode for good. One with no statistics is left for the engine to refuse."""
    norms = [
        module
        for module in model.modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.track_running_stats
    ]
    for norm in norms:
        vars(norm)["train"] = partial(_stay_in_eval_mode, norm)
        norm.eval()
    return len(norms)


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)


def _checkpoint(model: PreTrainedModel) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"{type(model).__name__} does not support --gradient_checkpointing.")
    model.activation_checkpointing_enable({"use_reentrant": False})
    # Only the reentrant kind needs this hook, which back-propagates through frozen layers.
    model.disable_input_require_grads()
