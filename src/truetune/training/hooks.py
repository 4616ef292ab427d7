"""What happens between the steps: by default, logs, evaluations and checkpoints on a cadence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truetune.models.objectives.cross_entropy import unwrapped
from truetune.models.source import has_remote_code
from truetune.reporting.page import Sample
from truetune.training.best_model import BestModel
from truetune.training.checkpoint.checkpointer import Checkpointer
from truetune.training.integrations import Reporters
from truetune.training.metrics import Entry, MetricsLogger
from truetune.training.optim.build import build_optimizer, build_schedule
from truetune.training.optim.weight_averaging import WeightAverage
from truetune.training.run import Run
from truetune.training.samplers import Step
from truetune.training.validation import Validator


@dataclass(frozen=True)
class TrainState:
    optimizer: Optimizer
    schedule: LRScheduler
    average: WeightAverage
    monitor: MetricsLogger
    keeper: Checkpointer


class TrainingHooks:
    """Every method is a collective. Trainer's callbacks take its place."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._best: BestModel | None = None

    def optimizer(self) -> Optimizer:
        return build_optimizer(self.run.model, self.run.recipe)

    def schedule(self, optimizer: Optimizer) -> LRScheduler:
        return build_schedule(optimizer, self.run.recipe, self.run.plan.steps, self.run.start.step)

    @contextmanager
    def supervising(self, controls: TrainState) -> Iterator[None]:
        run, monitor = self.run, controls.monitor
        if run.held_out and run.settings.output.load_best_model_at_end:
            self._best = BestModel(run, controls.keeper, monitor.say)
        reporters = Reporters(run, monitor.say)
        monitor.listeners.append(reporters.log)
        with reporters.reporting():
            if run.held_out and not run.start.step:
                monitor.write(self._scores(controls))
            yield
        if self._best:
            self._best.load(controls.average)

    def before_step(self, step: Step) -> None:
        """Nothing is due."""

    @contextmanager
    def updating(self) -> Iterator[None]:
        yield

    def after_step(self, step: Step, controls: TrainState) -> bool:
        """Whether to go on."""
        cadence, monitor = self.run.cadence, controls.monitor
        is_last = step.number == self.run.plan.steps
        evaluates = self.run.held_out and (is_last or cadence.evaluates.ends_with(step))
        scores = self._scores(controls) if evaluates else {}
        if is_last or evaluates or step.number % cadence.log_every == 0:
            monitor.write_with_training_figures(scores)
        if evaluates and self._best:
            self._best.consider(step.number, scores)
        if cadence.saves_after(step, is_last):
            controls.keeper.save(step.number)
        return True

    def samples(self) -> Sequence[Sample]:
        """For the report, which never quotes a private record."""
        feed = self.run.held_out or (None if self.run.is_private else self.run.train)
        try:
            return Validator(self.run, feed).samples() if feed else ()
        except Exception:
            # A model's own code often trains, but no longer fits transformers' `generate`.
            if has_remote_code(unwrapped(self.run.model)):
                return ()
            raise

    def _scores(self, controls: TrainState) -> Entry:
        held_out, monitor = self.run.held_out, controls.monitor
        assert held_out
        with controls.average.in_the_model(), monitor.counting("evaluating", len(held_out)) as tick:
            scores = Validator(self.run, held_out).scores(tick)
        monitor.show_scores(scores)
        return dict(scores)
