"""A run that is ready to start, wherever its model and records came from."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from truetune.backend.batch import LossesOf
from truetune.distributed.mesh import Mesh
from truetune.errors import InputError
from truetune.models.objectives.cross_entropy import TaskLosses
from truetune.models.objectives.user_loss import UserLoss
from truetune.models.quantised import count_weights
from truetune.models.save_pretrained import TaskInfo
from truetune.models.source import recorded_sources
from truetune.privacy.census import Census
from truetune.privacy.history import History
from truetune.privacy.shared_ledger import BudgetRequest, SharedLedger
from truetune.privacy.unit import Unit
from truetune.settings.train import RunSettings
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.user_level import UserMeanLoss
from truetune.training.checkpoint.meta import CheckpointMeta
from truetune.training.checkpoint.resume import ResumePoint, binding_settings
from truetune.training.intervals import Intervals
from truetune.training.optim.build import OptimizerConfig
from truetune.training.samplers import BatchSampler, PoissonSampler
from truetune.training.setup import defaults
from truetune.training.setup.build import (
    choose_cadence,
    choose_recipe,
    corrected_for_noise,
    poisson_plan,
    shuffled_plan,
)
from truetune.training.setup.census import census_of_count
from truetune.training.setup.history import history_after, notes_on_adapters
from truetune.training.terminal import Say

Row = tuple[str, str]


@dataclass(frozen=True)
class ModelBundle:
    """What is trained, and what is saved with it."""

    model: nn.Module
    tokenizer: Any  # or a processor, or None
    usage: TaskInfo | None  # None for a model with a task of its own
    losses_of: TaskLosses | UserLoss
    layout: Mesh


@dataclass(frozen=True)
class Run(ModelBundle):
    settings: RunSettings
    train: MicroBatchLoader
    plan: BatchSampler
    recipe: OptimizerConfig
    cadence: Intervals
    start: ResumePoint
    identity: CheckpointMeta  # what its checkpoints say of it
    unit: Unit
    held_out: MicroBatchLoader | None = None
    privacy_notes: tuple[str, ...] = ()
    described: tuple[Row, ...] = ()  # its settings, in words

    @property
    def folder(self) -> Path:
        return self.settings.output.output_dir

    @property
    def run_folder(self) -> Path:
        return self.settings.output.run_folder

    @property
    def history(self) -> History:
        """Of the weights once this run has changed them. It is charged its whole plan."""
        return self.identity.history

    @cached_property
    def losses_of_a_unit(self) -> LossesOf:
        """For the batches of `train`."""
        return UserMeanLoss(self.losses_of) if self.settings.protects_users else self.losses_of

    @property
    def claim(self) -> BudgetRequest | None:
        """On the budget that it shares with other runs."""
        privacy, plan = self.settings.privacy, self.plan
        if privacy.privacy_ledger is None or not isinstance(plan, PoissonSampler):
            return None
        return BudgetRequest(
            privacy.privacy_ledger,
            privacy.privacy_budget,
            plan.delta,
            self.unit.name,
            plan.ledger_after(plan.steps),
            self.folder,
            self.run_folder,
            self.start.continues_folder,
        )

    def renew_claim(self) -> SharedLedger | None:
        """A collective."""
        return self.layout.ranks.on_first(self.claim.renew) if self.claim else None

    @property
    def is_private(self) -> bool:
        return self.settings.privacy.enabled


def build_run(
    subject: ModelBundle,
    train: MicroBatchLoader,
    settings: RunSettings,
    start: ResumePoint,
    unit: Unit,
    say: Say,
    census: Census | None = None,
) -> Run:
    """A collective. A private run takes its census here, unless its labels needed one sooner."""
    ranks = subject.layout.ranks
    plan: BatchSampler
    if settings.privacy.enabled:
        census = census or census_of_count(len(train), settings, start, ranks)
        plan = poisson_plan(settings, census, len(train), ranks, start, say)
    else:
        plan = shuffled_plan(settings.steps, len(train), ranks, say)
    recipe = _recipe(settings, subject, plan)
    identity = _identity(settings, train, plan, recipe)
    commits = [source and source.commit for source in recorded_sources(subject.model)]
    if len(set(ranks.all_gather(str((identity, start.step, commits))))) > 1:
        raise InputError(
            "The ranks have different records, flags or checkpoints. Give every node the same "
            "command and files, and an --output_dir that they share."
        )
    start.require_same_run(identity, say)
    history = ranks.on_first(lambda: history_after(subject.model, settings, plan, start, unit, say))
    identity = replace(
        identity, census=census, history=history, began_in_format_1=start.began_in_format_1
    )
    cadence = choose_cadence(settings.output, settings.checkpoints, plan.steps)
    parts: dict[str, Any] = {
        "plan": plan,
        "recipe": recipe,
        "cadence": cadence,
        "identity": identity,
        "privacy_notes": notes_on_adapters(subject.model) if settings.privacy.enabled else (),
    }
    run = Run(**vars(subject) | parts, settings=settings, train=train, start=start, unit=unit)
    if run.claim:
        after = run.claim.granted()
        say(
            f"With this run, {run.claim.path} holds epsilon {after.spent:.3f} of {after.epsilon:g}."
        )
    return run


def _identity(
    settings: RunSettings, train: MicroBatchLoader, plan: BatchSampler, recipe: OptimizerConfig
) -> CheckpointMeta:
    records = f"{len(train)} with the hash {train.source.fingerprint}"
    must_match = binding_settings(settings, records, plan.batch_size)
    may_differ = {k.replace("_", " "): str(value) for k, value in asdict(recipe).items()}
    may_differ |= {"model": settings.model.model_name_or_path, "a last step of": str(plan.steps)}
    if isinstance(plan, PoissonSampler):
        may_differ["clipping norm"] = str(plan.mechanism.max_grad_norm)
        may_differ["clipping"] = plan.mechanism.clipping
        may_differ["noise"] = str(plan.mechanism.noise_multiplier)
    return CheckpointMeta(plan.steps, {}, must_match, may_differ)


def _recipe(settings: RunSettings, subject: ModelBundle, plan: BatchSampler) -> OptimizerConfig:
    weights, _ = count_weights(subject.model)
    task = subject.usage.task if subject.usage else "classification"
    rate = defaults.adaptive_learning_rate(task, settings, weights)
    recipe = choose_recipe(settings.optimizer, plan, rate)
    if isinstance(plan, PoissonSampler) and settings.privacy.noise_corrected_adam:
        recipe = corrected_for_noise(recipe, plan.mechanism)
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
