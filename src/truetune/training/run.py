"""A run that is ready to start, wherever its model and records came from."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from truetune.backend.batch import LossesOf
from truetune.distributed.mesh import Mesh
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.objectives.user_loss import UserLoss
from truetune.models.save_pretrained import TaskInfo
from truetune.privacy.history import History
from truetune.privacy.shared_ledger import BudgetRequest, SharedLedger
from truetune.privacy.unit import Unit
from truetune.settings.train import RunSettings
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.user_level import UserMeanLoss
from truetune.training.checkpoint.resume import CheckpointMeta, ResumePoint
from truetune.training.optim.build import OptimizerConfig
from truetune.training.private.plan import PrivacyPlan
from truetune.training.samplers import BatchSampler, Step

Row = tuple[str, str]


@dataclass(frozen=True)
class Interval:
    strategy: str  # "no", "steps" or "epoch"
    steps: int

    def ends_with(self, step: Step) -> bool:
        if self.strategy == "steps":
            return step.number % self.steps == 0
        return self.strategy == "epoch" and step.ends_epoch


@dataclass(frozen=True)
class Intervals:
    """When to log, evaluate and save, besides the start and the end."""

    log_every: int
    evaluates: Interval
    saves: Interval
    checkpoints_kept: int | None


@dataclass(frozen=True)
class ModelBundle:
    """What is trained, and what is saved with it."""

    model: nn.Module
    tokenizer: Any  # or a processor, or None
    task_info: TaskInfo | None  # None for a model with a task of its own
    losses_of: TaskLosses | UserLoss
    mesh: Mesh


@dataclass(frozen=True)
class Run(ModelBundle):
    settings: RunSettings
    train: MicroBatchLoader
    sampler: BatchSampler
    privacy: PrivacyPlan | None  # None in an ordinary run
    optimizer_config: OptimizerConfig
    intervals: Intervals
    start: ResumePoint
    checkpoint_meta: CheckpointMeta  # what its checkpoints say of it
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
        """The weights have this history once the run has changed them."""
        return self.checkpoint_meta.history

    @cached_property
    def losses_of_a_unit(self) -> LossesOf:
        """It gives one loss for each row of the batches of `train`."""
        return UserMeanLoss(self.losses_of) if self.settings.protects_users else self.losses_of

    @property
    def budget_request(self) -> BudgetRequest | None:
        """The run asks this of the budget that it shares with other runs."""
        privacy, plan = self.settings.privacy, self.privacy
        if privacy.privacy_ledger is None or plan is None:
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

    def renew_budget_request(self) -> SharedLedger | None:
        """A collective."""
        return self.mesh.ranks.on_first(self.budget_request.renew) if self.budget_request else None

    @property
    def is_private(self) -> bool:
        return self.privacy is not None
