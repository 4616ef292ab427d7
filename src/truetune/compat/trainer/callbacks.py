"""`TrainerCallback`s as the loop's supervisor: they say when to log, evaluate, save and stop."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainerControl, TrainerState, get_scheduler
from transformers.trainer_callback import CallbackHandler, ExportableState

from truetune.errors import InputError
from truetune.models.objectives.task_loss import TaskLosses
from truetune.reporting.page import Sample
from truetune.training.batching.loader import TokenDataset
from truetune.training.checkpoint import store
from truetune.training.hooks import TrainingHooks, TrainState
from truetune.training.metrics import Entry
from truetune.training.optim.build import decay_groups
from truetune.training.run import Run
from truetune.training.samplers import Step

_WISHES = ("should_log", "should_evaluate", "should_save", "should_training_stop")


class Host(Protocol):
    """What the supervisor reads and sets on its `Trainer`."""

    args: Any
    state: TrainerState
    control: TrainerControl
    callback_handler: CallbackHandler
    optimizer: Any
    lr_scheduler: Any
    given_optimizers: tuple[Any, Any]
    optimizer_cls_and_kwargs: tuple[Any, dict[str, Any]] | None

    def evaluate(self) -> dict[str, Any]: ...
    def log(self, logs: dict[str, Any]) -> None: ...


class Callbacks(TrainingHooks):
    def __init__(self, run: Run, trainer: Host) -> None:
        super().__init__(run)
        self._trainer = trainer
        self._arguments = trainer.args
        self._handler = trainer.callback_handler
        self._is_in_an_epoch = False
        self.train_state: TrainState | None = None
        self.frozen_norms = [
            module
            for module in run.model.modules()
            if run.is_private and getattr(module, "track_running_stats", False)
            if not module.training
        ]

    def set_training_mode(self) -> None:
        """Dropout and checkpointing act only in it. A private run may not thaw a batch norm."""
        self.run.model.train()
        for module in self.frozen_norms:
            module.eval()

    def optimizer(self) -> Optimizer:
        if self._trainer.optimizer_cls_and_kwargs:
            kind, options = self._trainer.optimizer_cls_and_kwargs
            groups = decay_groups(self.run.model, self.run.optimizer_config.weight_decay)
            return kind(groups, **{"lr": self.run.optimizer_config.learning_rate, **options})
        return self._trainer.given_optimizers[0] or super().optimizer()

    def schedule(self, optimizer: Optimizer) -> LRScheduler:
        kind, options = self._arguments.lr_scheduler_type, self._arguments.lr_scheduler_kwargs
        schedule = self._trainer.given_optimizers[1]
        if (
            schedule is None
            and not options
            and kind in ("linear", self.run.optimizer_config.schedule)
        ):
            return super().schedule(optimizer)
        warmup, steps = self.run.optimizer_config.warmup_steps, self.run.sampler.steps
        schedule = schedule or get_scheduler(kind, optimizer, warmup, steps, dict(options or {}))
        if self.run.start.step and schedule.last_epoch > self.run.start.step:
            if not isinstance(schedule, LambdaLR):
                raise InputError("The schedule is past the checkpoint. Make new optimizers.")
            schedule.last_epoch = self.run.start.step - 1  # it was interrupted later than that
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self.run.start.step - schedule.last_epoch if self.run.start.step else 0):
                schedule.step()
        return schedule

    @contextmanager
    def during_training(self, train_state: TrainState) -> Iterator[None]:
        trainer, handler = self._trainer, self._handler
        self.train_state, train_state.checkpointer.hooks_state = train_state, self._stored_state
        trainer.optimizer = handler.optimizer = train_state.optimizer
        trainer.lr_scheduler = handler.lr_scheduler = train_state.schedule
        trainer.state, trainer.control = self._first_state(), TrainerControl()
        if best := trainer.state.best_model_checkpoint:
            train_state.checkpointer.best = Path(best)
        self._tell("on_train_begin")
        if self._arguments.eval_on_start and not self.run.start.step:
            train_state.logger.write(self._scores_of_trainer(train_state))
        yield
        if self._is_in_an_epoch:
            self._tell("on_epoch_end")
        if self._arguments.load_best_model_at_end and train_state.checkpointer.best:
            store.load(train_state.checkpointer.best, self.run.model, None, train_state.average)

    def before_step(self, step: Step) -> None:
        if not self._is_in_an_epoch:
            self._tell("on_epoch_begin")
        self._is_in_an_epoch = True
        self._tell("on_step_begin")
        self.set_training_mode()

    @contextmanager
    def updating(self) -> Iterator[None]:
        self._tell("on_pre_optimizer_step")
        yield
        self._tell("on_optimizer_step")

    def after_step(self, step: Step, train_state: TrainState) -> bool:
        trainer = self._trainer
        trainer.state.global_step = step.number
        trainer.state.epoch = self.run.sampler.epochs_after(step.number)
        self._tell("on_step_end")
        if trainer.control.should_epoch_stop:
            raise InputError("A callback set should_epoch_stop, but the plan of steps is fixed.")
        self._agree()
        if step.ends_epoch or trainer.control.should_training_stop:
            self._is_in_an_epoch = False
            self._tell("on_epoch_end")
            self._agree()
        self._log_evaluate_save(step, train_state)
        return not trainer.control.should_training_stop

    def samples(self) -> Sequence[Sample]:
        is_ours = isinstance(self.run.losses_of, TaskLosses)
        return (
            super().samples() if is_ours and isinstance(self.run.train.source, TokenDataset) else ()
        )

    def _log_evaluate_save(self, step: Step, train_state: TrainState) -> None:
        trainer, entry, is_best = self._trainer, {}, False
        if trainer.control.should_log:
            entry = train_state.logger.training_figures()
            trainer.log({name: value for name, value in entry.items() if value is not None})
        elif trainer.control.should_training_stop:  # the report needs its last point
            entry = train_state.logger.training_figures()
        if trainer.control.should_evaluate:
            entry |= (scores := self._scores_of_trainer(train_state))
            is_best = self._is_new_best(scores)
            trainer.control.should_save |= is_best and self._arguments.save_strategy == "best"
        if entry:
            train_state.logger.write(entry)
        self._agree()
        if trainer.control.should_save:
            if is_best:
                train_state.checkpointer.best = train_state.checkpointer.path_after(step.number)
                trainer.state.best_model_checkpoint = str(train_state.checkpointer.best)
            train_state.checkpointer.save(step.number)
            self._tell("on_save")
            self._agree()

    def _scores_of_trainer(self, train_state: TrainState) -> Entry:
        with train_state.average.in_the_model():
            metrics = self._trainer.evaluate()
        scores = {
            name: float(value)
            for name, value in metrics.items()
            if name.startswith("eval_") and isinstance(value, int | float)
            if not name.endswith(("_runtime", "_per_second"))
        }
        train_state.logger.show_scores(scores)
        return dict(scores)

    def _is_new_best(self, scores: Entry) -> bool:
        arguments, state = self._arguments, self._trainer.state
        if arguments.metric_for_best_model is None:
            return False
        name = "eval_" + arguments.metric_for_best_model.removeprefix("eval_")
        if (score := scores.get(name)) is None:
            raise InputError(f"metric_for_best_model: {name} is not one of {', '.join(scores)}.")
        sign = 1 if arguments.greater_is_better else -1
        best = -math.inf if state.best_metric is None else sign * state.best_metric
        if sign * score > best:
            state.best_metric, state.best_global_step = score, state.global_step
        return sign * score > best

    def _tell(self, event: str) -> None:
        trainer = self._trainer
        trainer.control = getattr(self._handler, event)(
            trainer.args, trainer.state, trainer.control
        )

    def _agree(self) -> None:
        """A callback may act on one rank only, or by the clock."""
        control = self._trainer.control
        votes = self.run.mesh.ranks.all_reduce_sum(*(getattr(control, wish) for wish in _WISHES))
        vars(control).update(
            {wish: bool(count) for wish, count in zip(_WISHES, votes, strict=True)}
        )

    def _first_state(self) -> TrainerState:
        run, old = self.run, self._trainer.state
        stored = run.start.meta.supervisor if run.start.meta else {}
        known = {k: v for k, v in stored.get("state", {}).items() if k in vars(old)}
        state = TrainerState(**known)
        state.is_world_process_zero = old.is_world_process_zero
        state.is_local_process_zero = old.is_local_process_zero
        state.global_step, state.epoch = run.start.step, run.sampler.epochs_after(run.start.step)
        state.max_steps, state.train_batch_size = run.sampler.steps, run.train.limit.examples
        state.num_train_epochs = math.ceil(run.sampler.epochs_after(run.sampler.steps))
        state.compute_steps(self._arguments, run.sampler.steps)
        if state.best_model_checkpoint and run.start.checkpoint:  # the folder may have moved
            best = run.start.checkpoint.with_name(Path(state.best_model_checkpoint).name)
            state.best_model_checkpoint = str(best) if best.is_dir() else None
        if self._arguments.restore_callback_states_from_checkpoint:
            for callback in self._stateful():
                vars(callback).update(stored.get("callbacks", {}).get(type(callback).__name__, {}))
        return state

    def _stored_state(self) -> dict[str, Any]:
        callbacks = {type(each).__name__: each.state()["attributes"] for each in self._stateful()}
        return {"state": asdict(self._trainer.state), "callbacks": callbacks}

    def _stateful(self) -> list[Any]:
        return [each for each in self._handler.callbacks if isinstance(each, ExportableState)]
