"""A prepared run in a few lines, with every choice that the user did not make marked."""

import math
from collections.abc import Iterator
from dataclasses import asdict

from truetune.gradients.passes import trainable
from truetune.models.quantised import count_weights
from truetune.models.tasks import TASK_NAMES
from truetune.ranks.layout import Layout
from truetune.settings.groups import PrivacySettings
from truetune.settings.spread import Sharding
from truetune.settings.train import TrainSettings
from truetune.training.plan import PoissonPlan
from truetune.training.prepare import Run

Row = tuple[str, str]


def summary(run: Run, settings: TrainSettings) -> list[str]:
    rows = [*_model_rows(run, settings), *_step_rows(run, settings)]
    if isinstance(run.plan, PoissonPlan):
        rows += _privacy_rows(run.plan, settings.privacy)
    else:
        rows.append(("privacy", "none; --target_epsilon turns it on"))
    return [f"  {name:<15}{value}" for name, value in rows] + list(_cautions(run))


def _marked(text: str, *given: object) -> str:
    return text if any(value is not None for value in given) else f"{text} (chosen)"


def _model_rows(run: Run, settings: TrainSettings) -> Iterator[Row]:
    trained = sum(weight.numel() for weight in trainable(run.model).values())
    total, quantised = count_weights(run.model)
    how = f"LoRA of rank {settings.lora.lora_r}, " if settings.lora.use_peft else ""
    precision = run.precision
    yield "model", f"{settings.model.model_name_or_path}, {TASK_NAMES[run.usage.task]}"
    yield "trained", f"{how}{trained:,} of {total:,} weights, in {precision} on {run.train.device}"
    if settings.model.load_in_4bit:
        yield "in 4 bits", f"{quantised / total:.1%} of the weights"
    if run.losses_of.balancing_weight:
        yield "router loss", f"{run.losses_of.balancing_weight:g} x each example's own"
    if run.layout.ranks.count > 1 or run.layout.shards:
        yield "ranks", _spread(run.layout, settings.spread.sharding)
    named = {role.removesuffix("_column"): name for role, name in asdict(run.columns).items()}
    yield "columns", ", ".join(f'{role} "{name}"' for role, name in named.items() if name)
    if run.usage.labels:
        yield "labels", _marked(", ".join(run.usage.labels), settings.data.labels)
    yield "max length", _marked(f"{run.usage.max_length} tokens", settings.data.max_length)


def _spread(layout: Layout, sharding: Sharding | None) -> str:
    if sharding is None:
        return f"{layout.ranks.count}, each with a copy of the model"
    offloaded = ", offloaded to the CPU" if sharding.offloads else ""
    return f"{layout.ranks.count}, with the model sharded over {layout.shard_count}{offloaded}"


def _step_rows(run: Run, settings: TrainSettings) -> Iterator[Row]:
    plan, recipe, steps, optimizer = run.plan, run.recipe, settings.steps, settings.optimizer
    size = _marked(
        f"{plan.batch_size:,}{' on average' if isinstance(plan, PoissonPlan) else ''}",
        steps.global_batch_size,
        steps.per_device_train_batch_size,
        steps.gradient_accumulation_steps,
    )
    yield "batch size", f"{size}, up to {run.train.micro_batch_size} in a forward pass"
    length = f"{plan.steps:,}, or {plan.epochs_after(plan.steps):.3g} epochs"
    yield "steps", _marked(length, steps.fixed_steps, steps.num_train_epochs)
    clipping = f", step clipped to {recipe.max_grad_norm:g}" if recipe.max_grad_norm else ""
    yield "optimizer", f"{recipe.optimizer}, weight decay {recipe.weight_decay:g}{clipping}"
    yield "learning rate", _marked(f"{recipe.learning_rate:g}", optimizer.learning_rate)
    warmup = f", {recipe.warmup_steps} steps of warm-up" if recipe.warmup_steps else ""
    yield "schedule", _marked(recipe.schedule, optimizer.lr_scheduler_type) + warmup


def _privacy_rows(plan: PoissonPlan, privacy: PrivacySettings) -> Iterator[Row]:
    mechanism, epsilon = plan.mechanism, plan.epsilon_after(plan.steps)
    norm = f"{mechanism.max_grad_norm:g} an example"
    yield "clipping norm", _marked(norm, privacy.per_example_max_grad_norm)
    yield "noise", _marked(f"{mechanism.noise_multiplier:g} x the norm", privacy.noise_multiplier)
    yield "delta", _marked(f"{mechanism.delta:g}", privacy.target_delta)
    yield "epsilon", f"{epsilon:.3f}, with the number of records treated as public"


def _cautions(run: Run) -> Iterator[str]:
    if not isinstance(run.plan, PoissonPlan):
        return
    mechanism = run.plan.mechanism
    yield from run.privacy_notes
    if run.plan.key.is_insecure:
        yield "This run is NOT PRIVATE: whoever knows --insecure_privacy_seed can undo the noise."
    elif math.isinf(run.plan.epsilon_after(run.plan.steps)):
        yield "This run is NOT PRIVATE: it adds too little noise for any epsilon to hold."
    elif mechanism.delta * mechanism.records >= 1:
        yield "Delta is 1 / records or more, which allows whole records to leak. Lower it."
