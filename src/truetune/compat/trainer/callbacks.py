"""Runs `TrainerCallback`s as the loop's hooks. They say when to log, evaluate, save and stop."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import peft
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers import TrainerCallback, TrainerControl, TrainerState, get_scheduler
from transformers.integrations import (
    TensorBoardCallback,
    get_reporting_integration_callbacks,
    is_tensorboard_available,
)
from transformers.trainer_callback import ExportableState

from truetune.backend.batch import LossesOf
from truetune.compat.trainer.arguments import field_of
from truetune.distributed.process_group import Ranks
from truetune.errors import InputError
from truetune.models.objectives.task_loss import TaskLosses
from truetune.reporting.page import Sample
from truetune.settings.train import RunSettings
from truetune.training.batching.source import TokenDataset
from truetune.training.checkpoint.output_dir import is_within, make_run_folder
from truetune.training.hooks import TrainingHooks, TrainState
from truetune.training.metrics import Entry
from truetune.training.optim.build import decay_groups
from truetune.training.run import Run
from truetune.training.samplers import Step
from truetune.training.terminal import Log

_CONTROL_FLAGS = ("should_log", "should_evaluate", "should_save", "should_training_stop")


def fire(trainer: Any, event: str, *details: Any) -> None:
    handle = getattr(trainer.callback_handler, event)
    trainer.control = handle(trainer.args, trainer.state, trainer.control, *details)


class CallbackHooks(TrainingHooks):
    def __init__(self, run: Run, trainer: Any) -> None:
        super().__init__(run)
        self._trainer = trainer
        self._arguments = trainer.args
        self._is_in_an_epoch = False
        self.train_state: TrainState | None = None
        self.frozen_norms = [
            module
            for path, module in run.model.named_modules()
            if getattr(module, "track_running_stats", False) and _is_frozen(path, module, run)
        ]

    def set_training_mode(self) -> None:
        """Dropout and checkpointing need that mode. The frozen norms stay in eval mode."""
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
        schedule, config = self._trainer.given_optimizers[1], self.run.optimizer_config
        if schedule is None and not options and kind in ("linear", config.schedule):
            return super().schedule(optimizer)
        warmup, steps, taken = config.warmup_steps, self.run.sampler.steps, self.run.start.step
        schedule = schedule or get_scheduler(kind, optimizer, warmup, steps, dict(options or {}))
        if not taken:
            return schedule
        if schedule.last_epoch > taken:  # The run was interrupted after its checkpoint.
            if not isinstance(schedule, LambdaLR):
                raise InputError("The schedule is past the checkpoint. Make new optimizers.")
            schedule.last_epoch = taken - 1
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(taken - schedule.last_epoch):
                schedule.step()
        return schedule

    def reference(self) -> AbstractContextManager[tuple[nn.Module, LossesOf]]:
        return self._trainer.reference()

    @contextmanager
    def during_training(self, train_state: TrainState) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        self.train_state, train_state.checkpointer.hooks_state = train_state, self._stored_state
        trainer.optimizer = handler.optimizer = train_state.optimizer
        trainer.lr_scheduler = handler.lr_scheduler = train_state.schedule
        trainer.state, trainer.control = self._first_state(), TrainerControl()
        if best := trainer.state.best_model_checkpoint:
            train_state.checkpointer.best = Path(best)
        fire(self._trainer, "on_train_begin")
        if self._arguments.eval_on_start and not self.run.start.step:
            train_state.logger.write(self._evaluate(train_state))
        yield
        if self._is_in_an_epoch:
            fire(self._trainer, "on_epoch_end")
        if self._arguments.load_best_model_at_end and train_state.checkpointer.best:
            train_state.checkpointer.load_best()

    def before_step(self, step: Step) -> None:
        if not self._is_in_an_epoch:
            fire(self._trainer, "on_epoch_begin")
        self._is_in_an_epoch = True
        fire(self._trainer, "on_step_begin")
        self.set_training_mode()

    @contextmanager
    def updating(self) -> Iterator[None]:
        fire(self._trainer, "on_pre_optimizer_step")
        yield
        fire(self._trainer, "on_optimizer_step")

    def after_step(self, step: Step, train_state: TrainState) -> bool:
        trainer = self._trainer
        trainer.state.global_step = step.number
        trainer.state.epoch = self.run.sampler.epochs_after(step.number)
        fire(self._trainer, "on_step_end")
        if trainer.control.should_epoch_stop:
            raise InputError("A callback set should_epoch_stop, but the plan of steps is fixed.")
        self._sync_control()
        if step.ends_epoch or trainer.control.should_training_stop:
            self._is_in_an_epoch = False
            fire(self._trainer, "on_epoch_end")
            self._sync_control()
        self._log_evaluate_save(step, train_state)
        return not trainer.control.should_training_stop

    def samples(self) -> Sequence[Sample]:
        has_tokens = isinstance(self.run.train.source, TokenDataset)
        has_our_loss = isinstance(self.run.losses_of, TaskLosses)
        return super().samples() if has_tokens and has_our_loss else ()

    def _log_evaluate_save(self, step: Step, train_state: TrainState) -> None:
        trainer, entry, is_best = self._trainer, {}, False
        if trainer.control.should_log:
            entry = train_state.logger.training_figures()
            trainer.log({name: value for name, value in entry.items() if value is not None})
        elif trainer.control.should_training_stop:  # The report needs its last point.
            entry = train_state.logger.training_figures()
        if trainer.control.should_evaluate:
            entry |= (scores := self._evaluate(train_state))
            is_best = self._is_new_best(scores)
            trainer.control.should_save |= is_best and self._arguments.save_strategy == "best"
        if entry:
            train_state.logger.write(entry)
        self._sync_control()
        if trainer.control.should_save:
            if is_best:
                train_state.checkpointer.best = train_state.checkpointer.path_after(step.number)
                trainer.state.best_model_checkpoint = str(train_state.checkpointer.best)
            train_state.checkpointer.save(step.number)
            fire(self._trainer, "on_save")
            self._sync_control()

    def _evaluate(self, train_state: TrainState) -> Entry:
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

    def _sync_control(self) -> None:
        """Sets a flag on every rank if any has set it, as a callback may go by rank or by clock."""
        control = self._trainer.control
        votes = self.run.mesh.ranks.all_reduce_sum(
            *(getattr(control, flag) for flag in _CONTROL_FLAGS)
        )
        for flag, count in zip(_CONTROL_FLAGS, votes, strict=True):
            setattr(control, flag, bool(count))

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
        if state.best_model_checkpoint and run.start.checkpoint:  # The folder may have moved.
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
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if isinstance(each, ExportableState)]


def reporters_for(arguments: Any) -> list[type[TrainerCallback]]:
    """Gives the callbacks that `report_to` names, which are transformers' own."""
    reporters = get_reporting_integration_callbacks(arguments.report_to)
    if TensorBoardCallback in reporters and not is_tensorboard_available():
        raise InputError(
            "TensorBoard is not installed. Run pip install tensorboard, "
            "or take it out of report_to."
        )
    return reporters


def place_tensorboard_logs(trainer: Any, settings: RunSettings, ranks: Ranks, log: Log) -> None:
    """The logs hold exact losses, so a private run keeps them out of its release."""
    callbacks, output = trainer.callback_handler.callbacks, settings.output
    if not (boards := [each for each in callbacks if isinstance(each, TensorBoardCallback)]):
        return
    folder = field_of(trainer.args, "logging_dir")
    if folder and settings.privacy.enabled and is_within(Path(folder), output.output_dir):
        log(f"logging_dir lies in the release, so {output.run_folder} is used.")
        folder = None
    if folder is None:
        folder = ranks.on_first(lambda: make_run_folder(output)) / "tensorboard"
    for board in boards:
        if board.logging_dir is None:
            board.logging_dir = str(Path(folder))


def _is_frozen(path: str, norm: nn.Module, run: Run) -> bool:
    """Statistics stay as they are if epsilon would not cover them, or the save would lose them."""
    if run.is_private:
        return isinstance(norm, nn.modules.batchnorm._BatchNorm) or not norm.training
    is_saved = ".modules_to_save." in path or ".original_module" in path
    return isinstance(run.model, peft.PeftModel) and not is_saved
