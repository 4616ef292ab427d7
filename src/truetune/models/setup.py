"""The order in which a model is made ready to train."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from truetune.data.tokens import Task
from truetune.errors import InputError
from truetune.gradients.budget import set_budget
from truetune.gradients.hub_kernels import disable_hub_kernels
from truetune.models.adapters import add_adapters
from truetune.models.balancing import balancing_weight
from truetune.models.biases import freeze_all_but_biases
from truetune.models.load import (
    Loaded,
    has_tokenizer_files,
    is_adapter_folder,
    load_config,
    load_model,
    load_tokenizer,
    refusing,
    without_dropout,
    without_weights,
)
from truetune.models.losses import TaskLosses, pools_last_token, unwrapped, with_head
from truetune.models.placing import place
from truetune.models.quantised import quantise
from truetune.models.tasks import task_of
from truetune.models.unread import unread_weights
from truetune.ranks.layout import Layout
from truetune.settings.text import listed
from truetune.settings.train import RunSettings

_LEAST_CLIPPING_BYTES = 1 << 27


@dataclass(frozen=True)
class Blueprint:
    """What is known of a model before its weights are read."""

    name: str
    config: PreTrainedConfig
    tokenizer: Any  # None only without weights
    task: Task
    has_weights: bool = True  # else the model is built from its config, for a plan

    @classmethod
    def read(cls, name: str, kind_of_records: str, has_weights: bool = True) -> "Blueprint":
        if is_adapter_folder(name):
            raise InputError(
                f"{name} holds LoRA adapters, not a whole model. Give its base model, or merge the "
                "two with `truetune export` and give the result."
            )
        config = load_config(name)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantised. Give the model in full precision.")
        task = task_of(config, kind_of_records, name)
        try:
            return cls(name, config, load_tokenizer(name), task, has_weights)
        except InputError:
            if has_weights or has_tokenizer_files(name):
                raise
            return cls(name, config, None, task, has_weights)

    @classmethod
    def of_config(cls, name: str, task: Task) -> "Blueprint":
        return cls(name, load_config(name), None, task, has_weights=False)


def set_up_model(
    blueprint: Blueprint,
    labels: Sequence[str] | None,
    settings: RunSettings,
    layout: Layout,
    say: Callable[[str], None],
) -> tuple[nn.Module, TaskLosses]:
    """Load, add adapters, quantise, checkpoint, shard. Build the optimizer only afterwards."""
    asked, task = settings.model, blueprint.task
    with torch.device("meta") if layout.ranks.are_imagined else nullcontext():
        loaded = load_for(blueprint, labels, settings, say)
        balancing = balancing_weight(loaded.model, asked.router_aux_loss_coef)
        model: nn.Module = loaded.model
        if settings.lora.use_peft:
            model = add_adapters(loaded.model, task, settings.lora, loaded.new_weights)
    if settings.model.bias_only:
        freeze_all_but_biases(loaded.model, task, loaded.new_weights)
    make_ready(model, settings, layout)
    losses_of = TaskLosses(task, asked.precision, balancing, asked.load_in_4bit)
    return model.train(), losses_of if layout.ranks.are_imagined else with_head(losses_of, model)


def load_for(
    blueprint: Blueprint,
    labels: Sequence[str] | None,
    settings: RunSettings,
    say: Callable[[str], None],
) -> Loaded:
    """Weights that will be sharded or quantised stay in their files until `make_ready`."""
    asked, task = settings.model, blueprint.task
    config = without_dropout(blueprint.config) if asked.disable_dropout else blueprint.config
    if not blueprint.has_weights:
        return Loaded(without_weights(config, task, labels, asked.attn_implementation), ())
    in_parts = settings.spread.sharding or asked.load_in_4bit
    unread = _unread(blueprint.name, say) if in_parts else None
    loaded = load_model(blueprint.name, config, task, labels, asked.attn_implementation, unread)
    if loaded.new_weights:
        say(f"New weights, which start from random values: {listed(loaded.new_weights)}.")
    fit_to_tokenizer(loaded.model, blueprint.tokenizer, task)
    return loaded


def make_ready(model: nn.Module, settings: RunSettings, layout: Layout) -> None:
    """What follows the adapters."""
    disable_hub_kernels(model)
    if settings.model.load_in_4bit:
        quantise(model)
    if settings.model.gradient_checkpointing:
        _checkpoint(unwrapped(model))
    if not layout.ranks.are_imagined:
        place(model, layout, settings.spread.sharding, settings.privacy.enabled)
    set_budget(model, _clipping_bytes(model, settings, layout))


def _clipping_bytes(model: nn.Module, settings: RunSettings, layout: Layout) -> float | None:
    """Without checkpointing, kept gradients only take the room that activations give up."""
    if (asked := settings.privacy.clipping_memory) is not None:
        return asked * 2**30
    if not (settings.privacy.enabled and settings.model.gradient_checkpointing):
        return None
    # A trained weight also has a gradient, and two slots in AdamW.
    held = sum(w.nbytes * (4 if w.requires_grad else 1) for w in model.parameters())
    return max(held / layout.shard_count / 10, _LEAST_CLIPPING_BYTES)


def _unread(name: str, say: Callable[[str], None]) -> dict[str, Tensor] | None:
    with refusing(f"The weights of {name}"):
        weights = unread_weights(name)
    if weights is None:
        say(f"{name} has no safetensors files, so each rank has to load all of it first.")
    return weights


def fit_to_tokenizer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, task: Task
) -> None:
    """Tell the model its pad token, for plain transformers to use on the saved copy.

    This comes after loading: an embedding built with a pad id never trains that row.
    """
    config = model.config.get_text_config()
    if task != "classification":
        _fit_generation(model, tokenizer)
    elif pools_last_token(model):
        # If every text ends in the pad token, transformers would pool one place early. With no
        # pad id it pools the true last token, as we do, and refuses padded batches.
        ends_in_pad = tokenizer("a")["input_ids"][-1] == tokenizer.pad_token_id
        config.pad_token_id = None if ends_in_pad else tokenizer.pad_token_id


def _fit_generation(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Make generation pad as the tokenizer does, and stop at the token that ends our targets."""
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # transformers loads such a config, then refuses to save it after training
        model.generation_config = GenerationConfig.from_model_config(model.config)
    model.generation_config.pad_token_id = tokenizer.pad_token_id
    stops = model.generation_config.eos_token_id
    stops = [stops] if isinstance(stops, int) else list(stops or ())
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in stops:
        model.generation_config.eos_token_id = [*stops, tokenizer.eos_token_id]


def _checkpoint(model: PreTrainedModel) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"{type(model).__name__} does not support --gradient_checkpointing.")
    model.activation_checkpointing_enable({"use_reentrant": False})
    # Only the reentrant kind needs this hook, which back-propagates through frozen layers.
    model.disable_input_require_grads()
