"""What happens between the steps: by default, logs, evaluations and checkpoints at intervals."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truetune.backend.architectures import unwrapped
from truetune.backend.batch import LossesOf
from truetune.models.source import has_remote_code
from truetune.reporting.page import Sample
from truetune.training.best_model import BestModel
from truetune.training.checkpoint.checkpointer import Checkpointer
from truetune.training.integrations import Reporters
from truetune.training.metrics import Entry, MetricsLogger
from truetune.training.optim.build import build_optimizer, build_schedule
from truetune.training.optim.weight_averaging import WeightAverage
from truetune.training.private.plan import Accountant
from truetune.training.run import Run
from truetune.training.samplers import Step
from truetune.training.validation import Validator


@dataclass(frozen=True)
class TrainState:
    optimizer: Optimizer
    schedule: LRScheduler
    average: WeightAverage
    logger: MetricsLogger
    checkpointer: Checkpointer
    accountant: Accountant | None  # of a private run


class TrainingHooks:
    """Every method is a collective. Trainer's callbacks take its place."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._best: BestModel | None = None

    def optimizer(self) -> Optimizer:
        return build_optimizer(self.run.model, self.run.optimizer_config)

    def schedule(self, optimizer: Optimizer) -> LRScheduler:
        return build_schedule(
            optimizer, self.run.optimizer_config, self.run.sampler.steps, self.run.start.step
        )

    def reference(self) -> AbstractContextManager[tuple[nn.Module, LossesOf]]:
        """Gives DPO's reference model and its loss. The weights are still those of the start."""
        return nullcontext((self.run.model, self.run.losses_of))

    @contextmanager
    def during_training(self, state: TrainState) -> Iterator[None]:
        run, logger = self.run, state.logger
        if run.held_out and run.settings.output.load_best_model_at_end and run.sampler.steps:
            self._best = BestModel(run, state.checkpointer, logger.log)
        reporters = Reporters(run, logger.log)
        logger.listeners.append(reporters.log)
        with reporters.reporting():
            if run.held_out and not run.start.step:
                logger.write(self._scores(state))
            yield
        if self._best:
            self._best.load()

    def after_head(self, state: TrainState) -> None:
        scores = self._scores(state, "with the private head") if self.run.held_out else {}
        state.logger.write(scores)

    def before_step(self, step: Step) -> None:
        """Nothing is due."""

    @contextmanager
    def updating(self) -> Iterator[None]:
        yield

    def after_step(self, step: Step, state: TrainState) -> bool:
        """Returns whether to go on."""
        intervals, logger = self.run.intervals, state.logger
        is_last = step.number == self.run.sampler.steps
        evaluates = self.run.held_out and (is_last or intervals.evaluates.ends_with(step))
        scores = self._scores(state) if evaluates else {}
        if is_last or evaluates or step.number % intervals.log_every == 0:
            logger.write_with_training_figures(scores)
        if evaluates and self._best:
            self._best.consider(step.number, scores)
        if intervals.saves.ends_with(step) or (is_last and intervals.saves.strategy != "no"):
            state.checkpointer.save(step.number)
        return True

    def samples(self) -> Sequence[Sample]:
        """Returns examples for the report, which never quotes a private record."""
        loader = self.run.held_out or (None if self.run.is_private else self.run.train)
        try:
            return Validator(self.run, loader).samples() if loader else ()
        except Exception:
            # A model's own code often trains, but no longer fits transformers' `generate`.
            if has_remote_code(unwrapped(self.run.model)):
                return ()
            raise

    def _scores(self, state: TrainState, when: str | None = None) -> Entry:
        held_out, logger = self.run.held_out, state.logger
        assert held_out
        with state.average.in_the_model(), logger.counting("evaluating", len(held_out)) as tick:
            scores, by_class = Validator(self.run, held_out).scores(tick)
        logger.note_classes(by_class)
        logger.show_scores(scores, when)
        return dict(scores)
