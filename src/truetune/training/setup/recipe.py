"""What a run with --target_epsilon does when the user does not say, and why.

Every rule reads only public facts: the task, the model's size, the kind of device, the census and
epsilon. docs/recipe.md states them, and docs/benchmarks.md has the runs behind them.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from dp_accounting.gaussian_mechanism import get_sigma_gaussian
from torch import nn

from truetune.errors import InputError
from truetune.models.for_training import ModelSpec
from truetune.models.head import output_layer
from truetune.models.quantised import count_weights
from truetune.privacy.accounting.epsilon import default_delta
from truetune.privacy.census import Census
from truetune.privacy.mechanism import Mechanism
from truetune.settings.train import RunSettings, TrainSettings
from truetune.tasks.base import Task
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import TokenDataset
from truetune.training.batching.user_level import UserLevelSource
from truetune.training.checkpoint.resume import (
    BATCH_SIZE,
    DROPOUT,
    FROZEN_EMBEDDINGS,
    LAST_STEP,
    PRIVATE_HEAD,
    ResumePoint,
)
from truetune.training.private.census import census_with_length
from truetune.training.run import ModelBundle, Row, Run
from truetune.training.samplers import share_of
from truetune.training.setup import defaults

# A head gains little once units x mu / (outputs x sqrt(width)) is past this.
_ENOUGH_FOR_A_HEAD = 50
_LEAST_HEAD_SHARE, _MOST_HEAD_SHARE = 0.05, 0.5
_LEAST_UNITS_FOR_A_HEAD = 8000
_EPOCHS, _FEW_EPOCHS, _MOST_EXAMPLES = 10, 4, 2_000_000
_OPERATIONS_ON_A_CPU, _LEAST_EXAMPLES_ON_A_CPU = 1e14, 2000
_TOKENS_IN_A_TEXT = 32  # if the census has no length
_FEWEST_STEPS, _MOST_STEPS = 24, 400
# Noise moves a weight by the rate times the root of the steps, so the rules hold that product.
_DRIFT_AFTER_A_HEAD, _DRIFT_PER_USUAL_RATE = 0.1, 25
_MOST_RATE_PER_NOISE_AFTER_A_HEAD, _MOST_RATE_PER_NOISE = 0.5, 3


def with_recipe(
    settings: TrainSettings, spec: ModelSpec, labels: Sequence[str] | None, start: ResumePoint
) -> TrainSettings:
    """Settles the choices that change the model. A resumed run keeps those that it began with."""
    asked, obstacle = settings.recipe, _obstacle_to_a_head(settings, spec)
    if asked.private_head and obstacle:
        raise InputError(f"--private_head does not suit this run: {obstacle}. Leave it out.")
    keeps_head = spec.task.is_saved_in(spec.config) and spec.task.labels_of(spec.config) == labels
    has_own_rate = settings.optimizer.learning_rate or not settings.optimizer.is_adamw
    usual = not (obstacle or keeps_head or has_own_rate)
    earlier = start.meta.must_match if start.meta else None
    head = _first(asked.private_head, earlier and bool(earlier.get(PRIVATE_HEAD)), usual)
    frozen = _first(asked.freeze_embeddings, earlier and bool(earlier.get(FROZEN_EMBEDDINGS)), head)
    # Dropout's noise takes up part of each clipped gradient, and a fitted head magnifies it.
    # A reference model is scored without it.
    needless = head or spec.task.needs_reference or _tunes_a_generator(spec.task, settings, start)
    was_off = start.meta.may_differ.get(DROPOUT) == "off" if start.meta else None
    is_off = _first(settings.model.disable_dropout, was_off, needless)
    model = replace(settings.model, disable_dropout=is_off)
    recipe = replace(asked, private_head=head, freeze_embeddings=frozen)
    return replace(settings, model=model, recipe=recipe)


def _obstacle_to_a_head(settings: RunSettings, spec: ModelSpec) -> str | None:
    if not settings.privacy.target_epsilon:
        return "it takes a share of --target_epsilon"
    if spec.task.link is None:
        return f"a model for {spec.task.title} has no head to fit"
    return "the stored adapters have their own head" if spec.stored.adapters else None


def _first(*choices: bool | dict | None) -> bool:
    return next(bool(choice) for choice in choices if choice is not None)


@dataclass(frozen=True)
class HeadBudget:
    share: float  # of the budget's mu squared; at 1 the run takes no steps
    sample_rate: float


def head_budget(
    bundle: ModelBundle, settings: RunSettings, census: Census, mu: float
) -> HeadBudget:
    """The head gets what it needs. If that is most of the budget, steps would do more harm."""
    layer, units = output_layer(bundle.model), census.count
    assert layer is not None
    needed = _ENOUGH_FOR_A_HEAD * max(layer.out_features, 2) * math.sqrt(layer.in_features) / mu
    share = (needed / units) ** 2
    if share > _MOST_HEAD_SHARE:
        return HeadBudget(_MOST_HEAD_SHARE if settings.steps.has_length else 1.0, 1.0)
    share = max(share, _LEAST_HEAD_SHARE)
    # Few epochs make poor use of a budget, so their noise hardly grows if the head takes more.
    if not settings.steps.has_length and _examples(bundle, settings, census) < _FEW_EPOCHS * units:
        share = min(3 * share, _MOST_HEAD_SHARE)
    enough = max(needed / math.sqrt(_LEAST_HEAD_SHARE), _LEAST_UNITS_FOR_A_HEAD)
    return HeadBudget(share, min(enough / units, 1.0))


def batch_and_steps(
    bundle: ModelBundle, settings: RunSettings, census: Census, mu: float, start: ResumePoint
) -> tuple[int, int]:
    """`mu` is what the steps may spend. The batch may be larger than the data."""
    asked, earlier, units = settings.steps, start.meta, census.count
    epochs = asked.num_train_epochs or Fraction(_examples(bundle, settings, census), units)
    # A larger batch lowers the noise over the run, but from mu^2 / epochs of the data on it is
    # within a fifth of its floor. More steps are worth more than that.
    fewest = max(math.sqrt(epochs * units) / 5, _FEWEST_STEPS)
    fewest *= 1 if settings.recipe.private_head else 2
    usual = math.ceil(epochs * units / min(max((epochs / mu) ** 2, fewest), _MOST_STEPS))
    size = defaults.given_batch_size(asked, bundle.mesh.ranks.world_size)
    size = size or (earlier.must_match[BATCH_SIZE] if earlier else min(usual, units))
    if earlier and not asked.has_length:
        return size, int(earlier.may_differ[LAST_STEP])
    an_epoch = Fraction(units, min(size, units))
    if asked.num_train_epochs:
        return size, asked.fixed_steps or share_of(asked.num_train_epochs, an_epoch)
    return size, asked.fixed_steps or math.ceil(epochs * an_epoch)


def _examples(bundle: ModelBundle, settings: RunSettings, census: Census) -> int:
    """How many units the steps draw in all."""
    info = bundle.task_info
    usual = info.max_length if info and info.task.reads_images else _TOKENS_IN_A_TEXT
    return _affordable(bundle, census.count, census.length or usual * _most_records(settings))


def _most_records(settings: RunSettings) -> int:
    return settings.units.max_records_per_user if settings.protects_users else 1


def _affordable(bundle: ModelBundle, units: int, tokens: int) -> int:
    wanted, info = min(_EPOCHS * units, max(_MOST_EXAMPLES, units)), bundle.task_info
    if bundle.mesh.ranks.device.type != "cpu":
        return wanted
    tables = (each for each in bundle.model.modules() if isinstance(each, nn.Embedding))
    weights = count_weights(bundle.model)[0]
    if not (info and info.task.generates):  # Otherwise the output layer multiplies by a table.
        weights -= sum({each.weight: each.weight.numel() for each in tables}.values())
    operations = _OPERATIONS_ON_A_CPU * (info.task.time_on_a_cpu if info else 1)
    affordable = operations / (6 * max(weights, 1) * tokens)
    return min(wanted, max(round(affordable), _LEAST_EXAMPLES_ON_A_CPU))


def census_for_the_plan(
    census: Census, bundle: ModelBundle, train: MicroBatchLoader, settings: RunSettings
) -> Census:
    """A collective. Adds the units' mean length, if that could change the number of steps."""
    info, source = bundle.task_info, train.source
    records = source.tokens if isinstance(source, UserLevelSource) else source
    # A user's collator is not known to measure each record alone.
    is_text = info and not info.task.reads_images and isinstance(records, TokenDataset)
    epsilon, delta = settings.privacy.target_epsilon, settings.privacy.target_delta
    # A user who declared every count was promised that the census costs nothing.
    is_open = census.charge and not (census.length or settings.steps.has_length)
    if not (info and is_text and epsilon and is_open):
        return census
    mu = 1 / get_sigma_gaussian(epsilon, delta or default_delta(census.count))
    if settings.recipe.private_head and head_budget(bundle, settings, census, mu).share == 1:
        return census
    longest = min(info.max_length, defaults.MAX_LENGTH) * _most_records(settings)
    longest *= 2 if info.task.needs_reference else 1  # A pair has two sequences.
    if _affordable(bundle, census.count, longest) == _affordable(bundle, census.count, 1):
        return census
    # An encoder and its decoder each hold about half of the weights.
    return census_with_length(census, train.lengths.mean(1), longest, settings, bundle.mesh.ranks)


def sets_the_optimizer(bundle: ModelBundle, settings: RunSettings, start: ResumePoint) -> bool:
    """Says whether the recipe has the defaults of the rate, the schedule and the momentum."""
    info = bundle.task_info
    has_head = settings.recipe.private_head and not start.began_in_format_1
    return bool(has_head or (info and _tunes_a_generator(info.task, settings, start)))


def _tunes_a_generator(task: Task, settings: RunSettings, start: ResumePoint) -> bool:
    asked, has_budget = settings.optimizer, bool(settings.privacy.target_epsilon)
    leaves_rate_open = asked.is_adamw and not asked.learning_rate
    return task.generates and has_budget and leaves_rate_open and not start.began_in_format_1


def learning_rate(
    bundle: ModelBundle, settings: RunSettings, mechanism: Mechanism, steps: int, usual: float
) -> float:
    """Noise fills AdamW's denominator, so the gradient's part of a step grows as noise falls."""
    noise = mechanism.noise_multiplier / mechanism.expected_batch_size
    if settings.recipe.private_head:
        width = getattr(getattr(bundle.model, "config", None), "hidden_size", None) or 768
        rate = _DRIFT_AFTER_A_HEAD / math.sqrt(width * max(steps, _FEWEST_STEPS))
        rate = min(rate, _MOST_RATE_PER_NOISE_AFTER_A_HEAD * noise)
        rate *= 4.0 if settings.lora.use_peft or settings.model.bias_only else 1.0
        if not settings.leaves_clipping_open:  # Then every example may pull with full force.
            rate /= 3
    else:
        rate = usual * _DRIFT_PER_USUAL_RATE / math.sqrt(max(steps, 2 * _FEWEST_STEPS))
        rate = min(rate, _MOST_RATE_PER_NOISE * noise)
    return float(f"{rate:.2g}")


def momentum(steps: int) -> float:
    """AdamW's usual 0.9 lags by ten steps, which is too much of a short run."""
    return round(min(max(1 - 20 / max(steps, 1), 0.5), defaults.MOMENTUM), 2)


def reasons(run: Run) -> Iterator[Row]:
    """Says why each of the recipe's choices was made, for `truetune plan`."""
    settings, plan = run.settings, run.privacy
    if plan is None or not settings.privacy.target_epsilon:
        return
    units, asked = f"{run.unit.kind}s", settings.steps
    if plan.head:
        yield "private head", "A linear head on frozen features learns much from little budget."
        if plan.head.sample_rate < 1:
            yield "", f"{plan.head.sample_rate:.0%} of the {units} are enough to fit it."
    if not plan.steps:
        yield "no steps", f"With so few {units} for each output, the head needs the whole budget."
        return
    if plan.head:
        yield "then steps", "The head has enough, so the rest of the budget adapts the features."
        yield "frozen", "Steps would add more noise than gain to the head and the embeddings."
    if plan.head and settings.leaves_clipping_open:
        yield "clipping norm", "Above most gradients' norms, the head's mistakes count the most."
    if not asked.has_length:
        is_cut = run.sampler.epochs_after(plan.steps) < _EPOCHS and run.train.device.type == "cpu"
        longer = "A CPU would take hours for more. --num_train_epochs gives a better model."
        yield "length", longer if is_cut else f"Little is gained after {_EPOCHS} epochs."
        if is_cut and plan.census.length:
            yield "", f"That is at about {plan.census.length:,} tokens for a {run.unit.kind}."
    if not defaults.given_batch_size(asked, 1):
        yield (
            "batch size",
            "The smallest whose noise is near its floor, if that leaves enough steps.",
        )
    if sets_the_optimizer(run, settings, run.start) and not settings.optimizer.learning_rate:
        yield (
            "learning rate",
            "It bounds how far noise moves the weights, and decays to settle them.",
        )
