"""Everything that comes before the first step. Bad input is found here, and nothing is written."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn
from transformers import PreTrainedTokenizerBase

from truetune.data.columns import Columns
from truetune.data.tokens import Item
from truetune.errors import InputError
from truetune.models.export import Usage
from truetune.models.load import position_limit
from truetune.models.losses import TaskLosses, unwrapped
from truetune.models.padding import depends_on_padding
from truetune.models.setup import Blueprint, set_up_model
from truetune.settings.train import TrainSettings
from truetune.training import defaults
from truetune.training.choices import choose_cadence, choose_plan, choose_recipe
from truetune.training.feed import Feed
from truetune.training.folder import check_usable
from truetune.training.monitor import Cadence
from truetune.training.optimizer import Recipe
from truetune.training.plan import Plan
from truetune.training.records import (
    LABELS_NOTE,
    Records,
    Say,
    choose_max_length,
    labels_from_data,
    tokens_of,
)
from truetune.training.seeding import seeded


@dataclass(frozen=True)
class Run:
    """A run that is ready to start."""

    model: nn.Module
    tokenizer: PreTrainedTokenizerBase
    usage: Usage
    columns: Columns
    losses_of: TaskLosses
    train: Feed
    held_out: Feed | None
    plan: Plan
    recipe: Recipe
    cadence: Cadence
    folder: Path
    privacy_notes: tuple[str, ...]


def prepare(settings: TrainSettings, say: Say, will_write: bool = True) -> Run:
    """Check the cheap things first, so that a typo is not found after a long download."""
    name, output = settings.model.model_name_or_path, settings.output
    if will_write:
        check_usable(output.output_dir, output.overwrite_output_dir, name)
    records = Records.read(settings.data)
    blueprint = Blueprint.read(name, records.train.kind)
    labels, reads_labels = settings.data.labels, False
    if blueprint.task == "classification" and labels is None:
        labels, reads_labels = labels_from_data(records.train, blueprint.config), True
    with seeded(settings.steps.seed):
        model = set_up_model(blueprint, labels, settings.model, settings.lora, say)
    limit, usual = position_limit(model, blueprint.config), blueprint.tokenizer.model_max_length
    max_length = choose_max_length(settings.data.max_length, limit, usual, say)
    usage = Usage(blueprint.task, records.train.kind, max_length, labels)
    train, held_out = _feeds(settings, records, blueprint, model, usage, say)
    plan = choose_plan(settings.steps, settings.privacy, len(train), say)
    return Run(
        model=model,
        tokenizer=blueprint.tokenizer,
        usage=usage,
        columns=records.train.columns,
        losses_of=TaskLosses(blueprint.task, settings.model.bf16),
        train=train,
        held_out=held_out,
        plan=plan,
        recipe=_recipe(settings, model, usage, plan),
        cadence=choose_cadence(output, plan.steps),
        folder=output.output_dir,
        privacy_notes=(LABELS_NOTE,) if reads_labels and settings.privacy.enabled else (),
    )


def _feeds(
    settings: TrainSettings,
    records: Records,
    blueprint: Blueprint,
    model: nn.Module,
    usage: Usage,
    say: Say,
) -> tuple[Feed, Feed | None]:
    items = tokens_of(records.train, blueprint, usage.max_length, usage.labels, say)
    _, size = defaults.batch_sizes(settings.steps, len(items), settings.privacy.enabled)
    pad, device = blueprint.tokenizer.pad_token_id, next(model.parameters()).device
    _require_embeddings(items, blueprint, model)
    same_length = depends_on_padding(model, blueprint.tokenizer, usage.task)
    if same_length:
        say("Padding changes this model's answers, so each forward pass holds one length.")
    train = Feed(items, size, pad, same_length, usage.task == "seq2seq", device)
    if records.held_out is None:
        return train, None
    items = tokens_of(records.held_out, blueprint, usage.max_length, usage.labels, say)
    size = settings.output.per_device_eval_batch_size or size
    _require_embeddings(items, blueprint, model)
    return train, replace(train, items=items, micro_batch_size=size)


def _require_embeddings(items: Sequence[Item], blueprint: Blueprint, model: nn.Module) -> None:
    rows = len(unwrapped(model).get_input_embeddings().weight)
    highest = max(blueprint.tokenizer.pad_token_id, max(max(item.input_ids) for item in items))
    if highest >= rows:
        raise InputError(
            f"The tokenizer of {blueprint.name} gives token {highest}, but the model has only "
            f"{rows} embeddings. Save the model with its own tokenizer, or resize its embeddings."
        )


def _recipe(settings: TrainSettings, model: nn.Module, usage: Usage, plan: Plan) -> Recipe:
    weights = sum(weight.numel() for weight in model.parameters())
    private, lora = settings.privacy.enabled, settings.lora.use_peft
    rate = defaults.adaptive_learning_rate(usage.task, private, lora, weights)
    recipe = choose_recipe(settings.optimizer, plan, rate)
    if recipe.warmup_steps and plan.steps == 1:
        raise InputError("A warm-up starts from a rate of 0, so a run of one step would not learn.")
    if recipe.schedule == "polynomial" and (
        recipe.learning_rate <= 1e-7 or recipe.warmup_steps >= plan.steps
    ):
        raise InputError(
            "The polynomial schedule needs a learning rate above 1e-7, where it ends, "
            "and a warm-up shorter than the run."
        )
    return recipe
