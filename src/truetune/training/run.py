"""A run that is ready to start, wherever its model and records came from."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from truetune.errors import InputError
from truetune.gradients.passes import LossesOf
from truetune.models.export import Usage
from truetune.models.losses import TaskLosses
from truetune.models.own_loss import OwnLoss
from truetune.models.quantised import count_weights
from truetune.privacy.budget import Claim
from truetune.ranks.layout import Layout
from truetune.settings.train import RunSettings
from truetune.training import defaults
from truetune.training.cadence import Cadence
from truetune.training.checkpoint.meta import CheckpointMeta
from truetune.training.choices import (
    choose_cadence,
    choose_plan,
    choose_recipe,
    corrected_for_noise,
)
from truetune.training.feed import Feed
from truetune.training.folder import run_folder
from truetune.training.optimizer import Recipe
from truetune.training.people import ByPerson
from truetune.training.plan import Plan, PoissonPlan
from truetune.training.resuming import Start, binding_settings
from truetune.training.terminal import Say

Row = tuple[str, str]


@dataclass(frozen=True)
class Subject:
    """What is trained, and what is saved with it."""

    model: nn.Module
    tokenizer: Any  # or a processor, or None
    usage: Usage | None  # None for a model with a task of its own
    losses_of: TaskLosses | OwnLoss
    layout: Layout


@dataclass(frozen=True)
class Run(Subject):
    settings: RunSettings
    train: Feed
    plan: Plan
    recipe: Recipe
    cadence: Cadence
    start: Start
    identity: CheckpointMeta  # what its checkpoints say of it
    held_out: Feed | None = None
    privacy_notes: tuple[str, ...] = ()
    described: tuple[Row, ...] = ()  # its settings, in words

    @property
    def folder(self) -> Path:
        return self.settings.output.output_dir

    @cached_property
    def losses_of_a_unit(self) -> LossesOf:
        """For the batches of `train`."""
        return ByPerson(self.losses_of) if self.settings.protects_users else self.losses_of

    @property
    def claim(self) -> Claim | None:
        """On the budget that it shares with other runs."""
        privacy, plan = self.settings.privacy, self.plan
        if privacy.privacy_ledger is None or not isinstance(plan, PoissonPlan):
            return None
        column = self.settings.users.get("user_column")
        return Claim(
            privacy.privacy_ledger,
            privacy.privacy_budget,
            plan.delta,
            self.settings.unit + (f' of the column "{column.strip().lower()}"' if column else ""),
            plan.ledger_after(plan.steps),
            run_folder(self.folder),
            self.start.continues_folder,
        )

    def renew_claim(self) -> None:
        if self.claim and self.layout.ranks.is_first:
            self.claim.renew()

    @property
    def is_private(self) -> bool:
        return isinstance(self.plan, PoissonPlan)


def planned(subject: Subject, train: Feed, settings: RunSettings, start: Start, say: Say) -> Run:
    """A collective."""
    ranks = subject.layout.ranks
    plan = choose_plan(settings.steps, settings.privacy, len(train), ranks, start, say)
    recipe = _recipe(settings, subject, plan)
    identity = _identity(settings, train, plan, recipe)
    if len({(str(other), step) for other, step in ranks.gathered((identity, start.step))}) > 1:
        raise InputError(
            "The ranks have different records, flags or checkpoints. Give every node the same "
            "command and files, and an --output_dir that they share."
        )
    start.require_same_run(identity, say)
    cadence = choose_cadence(settings.output, settings.checkpoints, plan.steps)
    parts: dict[str, Any] = {
        "plan": plan,
        "recipe": recipe,
        "cadence": cadence,
        "identity": identity,
    }
    run = Run(**vars(subject) | parts, settings=settings, train=train, start=start)
    if run.claim:
        after = run.claim.granted()
        say(
            f"With this run, {run.claim.path} holds epsilon {after.spent:.3f} of {after.epsilon:g}."
        )
    return run


def _identity(settings: RunSettings, train: Feed, plan: Plan, recipe: Recipe) -> CheckpointMeta:
    records = f"{len(train)} with the hash {train.source.fingerprint}"
    must_match = binding_settings(settings, records, plan.batch_size)
    may_differ = {k.replace("_", " "): str(value) for k, value in asdict(recipe).items()}
    may_differ |= {"model": settings.model.model_name_or_path, "a last step of": str(plan.steps)}
    if isinstance(plan, PoissonPlan):
        may_differ["clipping norm"] = str(plan.mechanism.max_grad_norm)
        may_differ["clipping"] = plan.mechanism.clipping
        may_differ["noise"] = str(plan.mechanism.noise_multiplier)
    return CheckpointMeta(plan.steps, {}, must_match, may_differ)


def _recipe(settings: RunSettings, subject: Subject, plan: Plan) -> Recipe:
    weights, _ = count_weights(subject.model)
    task = subject.usage.task if subject.usage else "classification"
    rate = defaults.adaptive_learning_rate(task, settings, weights)
    recipe = choose_recipe(settings.optimizer, plan, rate)
    if isinstance(plan, PoissonPlan) and settings.privacy.noise_corrected_adam:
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
