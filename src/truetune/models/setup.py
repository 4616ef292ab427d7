"""The order in which a model is made ready to train."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import nn
from transformers import (
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from truetune.data.tokens import Task
from truetune.errors import InputError
from truetune.models.adapters import add_adapters
from truetune.models.load import (
    choose_device,
    is_adapter_folder,
    load_config,
    load_model,
    load_tokenizer,
    without_dropout,
)
from truetune.models.losses import pools_last_token
from truetune.models.tasks import task_of
from truetune.settings.groups import LoraSettings, ModelSettings


@dataclass(frozen=True)
class Blueprint:
    """What is known of a model before its weights are read."""

    name: str
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    task: Task

    @classmethod
    def read(cls, name: str, kind_of_records: str) -> "Blueprint":
        if is_adapter_folder(name):
            raise InputError(
                f"{name} holds LoRA adapters, not a whole model. Give its base model, or merge the "
                "two with peft's merge_and_unload() and give the result."
            )
        config = load_config(name)
        if getattr(config, "quantization_config", None):
            raise InputError(f"{name} is quantised. Give the model in full precision.")
        task = task_of(config, kind_of_records, name)
        return cls(name, config, load_tokenizer(name), task)


def set_up_model(
    blueprint: Blueprint,
    labels: Sequence[str] | None,
    settings: ModelSettings,
    lora: LoraSettings,
    say: Callable[[str], None],
) -> nn.Module:
    """Load, add adapters, checkpoint, move. Build the optimizer only from what this returns."""
    config = without_dropout(blueprint.config) if settings.disable_dropout else blueprint.config
    loaded = load_model(
        blueprint.name, config, blueprint.task, labels, settings.attn_implementation
    )
    if loaded.new_weights:
        say(f"New weights, which start from random values: {_some(loaded.new_weights)}.")
    _fit_to_tokenizer(loaded.model, blueprint)
    _drop_router_loss(loaded.model, say)
    model: nn.Module = loaded.model
    if lora.use_peft:
        model = add_adapters(loaded.model, blueprint.task, lora, loaded.new_weights)
    if settings.gradient_checkpointing:
        _checkpoint(loaded.model)
    return model.to(choose_device(settings.use_cpu)).train()


def _fit_to_tokenizer(model: PreTrainedModel, blueprint: Blueprint) -> None:
    """Tell the model its pad token, for plain transformers to use on the saved copy.

    This comes after loading: an embedding built with a pad id never trains that row.
    """
    tokenizer, config = blueprint.tokenizer, model.config.get_text_config()
    if blueprint.task != "classification":
        fit_generation(model, tokenizer)
    elif pools_last_token(model):
        # If every text ends in the pad token, transformers would pool one place early. With no
        # pad id it pools the true last token, as we do, and refuses padded batches.
        ends_in_pad = tokenizer("a")["input_ids"][-1] == tokenizer.pad_token_id
        config.pad_token_id = None if ends_in_pad else tokenizer.pad_token_id


def fit_generation(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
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


def _drop_router_loss(model: PreTrainedModel, say: Callable[[str], None]) -> None:
    config = model.config.get_text_config()
    if getattr(config, "output_router_logits", False):
        config.output_router_logits = False
        say("The router's balancing loss is left out, because it is a statistic of a whole batch.")


def _checkpoint(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise InputError(f"{type(model).__name__} does not support --gradient_checkpointing.")
    model.activation_checkpointing_enable({"use_reentrant": False})
    # Only the reentrant kind needs this hook, which back-propagates through frozen layers.
    model.disable_input_require_grads()


def _some(names: Sequence[str], shown: int = 4) -> str:
    rest = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + rest
