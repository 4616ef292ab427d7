"""A run that is ready to start, wherever its model and records came from."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from truetune.backend.batch import LossesOf
from truetune.distributed.mesh import Mesh
from truetune.errors import InputError
from truetune.models.objectives.task_loss import TaskLosses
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
    choose_intervals,
    choose_optimizer_config,
    corrected_for_noise,
    poisson_sampler,
    shuffle_sampler,
)
from truetune.training.setup.census import census_of_count
from truetune.training.setup.history import history_after, notes_on_adapters
from truetune.training.terminal import Log

Row = tuple[str, str]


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
        """Of the weights once this run has changed them. It is charged its whole plan."""
        return self.checkpoint_meta.history

    @cached_property
    def losses_of_a_unit(self) -> LossesOf:
        """For the batches of `train`."""
        return UserMeanLoss(self.losses_of) if self.settings.protects_users else self.losses_of

    @property
    def budget_request(self) -> BudgetRequest | None:
        """On the budget that it shares with other runs."""
        privacy, sampler = self.settings.privacy, self.sampler
        if privacy.privacy_ledger is None or not isinstance(sampler, PoissonSampler):
            return None
        return BudgetRequest(
            privacy.privacy_ledger,
            privacy.privacy_budget,
            sampler.delta,
            self.unit.name,
            sampler.ledger_after(sampler.steps),
            self.folder,
            self.run_folder,
            self.start.continues_folder,
        )

    def renew_budget_request(self) -> SharedLedger | None:
        """A collective."""
        return self.mesh.ranks.on_first(self.budget_request.renew) if self.budget_request else None

    @property
    def is_private(self) -> bool:
        return self.settings.privacy.enabled


def build_run(
    bundle: ModelBundle,
    train: MicroBatchLoader,
    settings: RunSettings,
    start: ResumePoint,
    unit: Unit,
    log: Log,
    census: Census | None = None,
) -> Run:
    """A collective. A private run takes its census here, unless its labels needed one sooner."""
    ranks = bundle.mesh.ranks
    sampler: BatchSampler
    if settings.privacy.enabled:
        census = census or census_of_count(len(train), settings, start, ranks)
        sampler = poisson_sampler(settings, census, len(train), ranks, start, log)
    else:
        sampler = shuffle_sampler(settings.steps, len(train), ranks, log)
    optimizer_config = _optimizer_config(settings, bundle, sampler)
    checkpoint_meta = _checkpoint_meta(settings, train, sampler, optimizer_config)
    commits = [source and source.commit for source in recorded_sources(bundle.model)]
    if len(set(ranks.all_gather(str((checkpoint_meta, start.step, commits))))) > 1:
        raise InputError(
            "The ranks have different records, flags or checkpoints. Give every node the same "
            "command and files, and an --output_dir that they share."
        )
    start.require_same_run(checkpoint_meta, log)
    history = ranks.on_first(
        lambda: history_after(bundle.model, settings, sampler, start, unit, log)
    )
    checkpoint_meta = replace(
        checkpoint_meta, census=census, history=history, began_in_format_1=start.began_in_format_1
    )
    intervals = choose_intervals(settings.output, settings.checkpoints, sampler.steps)
    parts: dict[str, Any] = {
        "sampler": sampler,
        "optimizer_config": optimizer_config,
        "intervals": intervals,
        "checkpoint_meta": checkpoint_meta,
        "privacy_notes": notes_on_adapters(bundle.model) if settings.privacy.enabled else (),
    }
    run = Run(**vars(bundle) | parts, settings=settings, train=train, start=start, unit=unit)
    if request := run.budget_request:
        after = request.granted()
        log(f"With this run, {request.path} holds epsilon {after.spent:.3f} of {after.epsilon:g}.")
    return run


def _checkpoint_meta(
    settings: RunSettings,
    train: MicroBatchLoader,
    sampler: BatchSampler,
    optimizer_config: OptimizerConfig,
) -> CheckpointMeta:
    records = f"{len(train)} with the hash {train.source.fingerprint}"
    must_match = binding_settings(settings, records, sampler.batch_size)
    may_differ = {k.replace("_", " "): str(value) for k, value in asdict(optimizer_config).items()}
    may_differ |= {"model": settings.model.model_name_or_path, "a last step of": str(sampler.steps)}
    if isinstance(sampler, PoissonSampler):
        may_differ["clipping norm"] = str(sampler.mechanism.max_grad_norm)
        may_differ["clipping"] = sampler.mechanism.clipping
        may_differ["noise"] = str(sampler.mechanism.noise_multiplier)
    return CheckpointMeta(sampler.steps, {}, must_match, may_differ)


def _optimizer_config(
    settings: RunSettings, bundle: ModelBundle, sampler: BatchSampler
) -> OptimizerConfig:
    weights, _ = count_weights(bundle.model)
    task = bundle.task_info.task if bundle.task_info else None
    rate = defaults.adaptive_learning_rate(task, settings, weights)
    optimizer_config = choose_optimizer_config(settings.optimizer, sampler, rate)
    if isinstance(sampler, PoissonSampler) and settings.privacy.noise_corrected_adam:
        optimizer_config = corrected_for_noise(optimizer_config, sampler.mechanism)
    if optimizer_config.warmup_steps and sampler.steps == 1:
        raise InputError("A warm-up starts from a rate of 0, so a run of one step would not learn.")
    if optimizer_config.schedule == "polynomial" and (
        optimizer_config.learning_rate <= 1e-7 or optimizer_config.warmup_steps >= sampler.steps
    ):
        raise InputError(
            "The polynomial schedule needs a learning rate above 1e-7, where it ends, "
            "and a warm-up shorter than the run."
        )
    return optimizer_config
