"""A run from start to end: finish its set-up, take its steps, and save what they made."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from truetune.console import detachable_streams
from truetune.distributed.launch import on_stop_signals
from truetune.errors import InputError, TrainingError
from truetune.gradients.fast_paths import fast_paths_off
from truetune.models.history import stamp
from truetune.privacy.ledger import Ledger
from truetune.settings.options import AUTO
from truetune.training.checkpoint import store
from truetune.training.checkpoint.checkpointer import Checkpointer
from truetune.training.checkpoint.output_dir import LOG_FILE, reset_run_folder, run_folder_reserved
from truetune.training.checkpoint.resume import store_census
from truetune.training.hooks import TrainingHooks, TrainState
from truetune.training.loop import take_steps
from truetune.training.metrics import Entry, MetricsLogger
from truetune.training.optim.build import OptimizerState
from truetune.training.optim.loss_scale import LossScale
from truetune.training.optim.weight_averaging import WeightAverage
from truetune.training.private.accountant import Accountant
from truetune.training.run import Run
from truetune.training.save import SaveError, save_report, save_run, try_saving
from truetune.training.setup.auto_batch_size import limit_that_fits
from truetune.training.setup.engine import gradients_for
from truetune.training.setup.fp16_probe import loss_scale_for
from truetune.training.terminal import Log, Terminal


@dataclass(frozen=True)
class Outcome:
    log: list[Entry]
    statement: dict[str, Any] | None  # privacy.json, of a private run


@detachable_streams()
def train(run: Run, terminal: Terminal, hooks: TrainingHooks | None = None) -> Outcome:
    """A collective. Takes the steps that the run has left, then writes the model."""
    is_reference = run.is_private and run.settings.privacy.gradient_method == "reference"
    with fast_paths_off() if is_reference else nullcontext():
        return _train(run, terminal, hooks or TrainingHooks(run))


def _train(run: Run, terminal: Terminal, hooks: TrainingHooks) -> Outcome:
    start, ranks, scale = run.start, run.mesh.ranks, loss_scale_for(run)
    state = _first_state(run, hooks, scale, terminal)
    try_saving(run)
    if start.checkpoint:
        stamp(run.model, run.history)
        store.load(start.checkpoint, state.checkpointer.parts)
    if run.settings.steps.per_device_train_batch_size is AUTO:
        limit = limit_that_fits(run, gradients_for(run, replace(scale), lambda _: None))
        terminal.log(f"A forward pass holds up to {limit.tokens:,} tokens.")
        run = replace(run, train=replace(run.train, limit=limit))
    with (
        run_folder_reserved(run.settings.output, ranks),
        on_stop_signals(state.checkpointer.ask_to_stop),
    ):
        ranks.on_first(lambda: _charge_the_plan(run))
        spent = run.privacy.spent if run.privacy else Ledger()
        reset_run_folder(run.run_folder, ranks, start.step if start.continues_folder else 0, spent)
        with state.logger.watching(), hooks.during_training(state):
            take_steps(run, gradients_for(run, scale, terminal.log, state.accountant), state, hooks)
        statement = _save_or_checkpoint(run, state, terminal.log)
        state.average.settle()
        save_report(run, hooks.samples(), statement, terminal.log)
    return Outcome(state.logger.entries, statement)


def _first_state(
    run: Run, hooks: TrainingHooks, scale: LossScale, terminal: Terminal
) -> TrainState:
    model, ranks, optimizer = run.model, run.mesh.ranks, hooks.optimizer()
    schedule = hooks.schedule(optimizer)
    average = WeightAverage(model, run.settings.optimizer.average_weights)
    accountant = Accountant(run.privacy) if run.privacy else None
    parts = {
        "model": store.TrainedWeights(model),
        "buffer": store.Buffers(model),
        "optimizer": OptimizerState(model, optimizer),
        "average": average,
    }

    def ledger() -> Ledger | None:
        run.renew_budget_request()
        return accountant.ledger if accountant else None

    meta, kept = run.checkpoint_meta, run.intervals.checkpoints_kept
    checkpointer = Checkpointer(
        run.run_folder, parts, meta, ledger, scale.state_dict, kept, ranks, terminal.log
    )
    log_file = run.run_folder / LOG_FILE if ranks.is_first else None
    logger = MetricsLogger(run.sampler, log_file, terminal, run.start.step, run.privacy)
    return TrainState(optimizer, schedule, average, logger, checkpointer, accountant)


def _charge_the_plan(run: Run) -> None:
    if run.budget_request:
        run.budget_request.enter()
    if run.privacy:
        store_census(run.privacy.census, run.settings)


def _save_or_checkpoint(run: Run, state: TrainState, log: Log) -> dict[str, Any] | None:
    """If the model cannot be written, a checkpoint in the run folder may still keep the work."""
    taken = state.logger.taken
    try:
        with state.average.in_the_model():
            return save_run(run, run.folder, taken, state.accountant, log)
    except SaveError as error:
        if run.mesh.shards is not None:  # The other ranks may be in the middle of a gather.
            raise
        try:
            state.checkpointer.save(taken)
        except (TrainingError, InputError):
            raise error from None
        raise TrainingError(
            f"{error} The work is kept in {state.checkpointer.path_after(taken)}: make room, then "
            "run again with --resume_from_checkpoint."
        ) from error
