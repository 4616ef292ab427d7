"""A run from start to end: finish its set-up, take its steps, and save what they made.

There is one training loop. Private runs differ only in their sampler and their gradients.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from truetune.console import detachable_streams
from truetune.distributed.launch import on_stop_signals
from truetune.errors import InputError, TrainingError
from truetune.gradients.fast_paths import fast_paths_off
from truetune.models.history import stamp
from truetune.models.objectives.preference_loss import PreferenceLosses
from truetune.privacy.ledger import Ledger
from truetune.settings.options import AUTO
from truetune.settings.train import TrainSettings
from truetune.training.checkpoint.checkpointer import (
    Buffers,
    Checkpointer,
    TrainedWeights,
    load_checkpoint,
)
from truetune.training.checkpoint.output_dir import LOG_FILE, reset_run_folder, run_folder_reserved
from truetune.training.checkpoint.resume import CLIPPING_NORM, store_census
from truetune.training.hooks import TrainingHooks, TrainState
from truetune.training.metrics import Entry, MetricsLogger
from truetune.training.optim.build import OptimizerState
from truetune.training.optim.loss_scale import LossScale
from truetune.training.optim.weight_averaging import WeightAverage
from truetune.training.private.plan import Accountant
from truetune.training.private_head import HeadWeights, fit_private_head
from truetune.training.ref_log_probs import (
    REFERENCE,
    fill_ref_log_probs,
    identify_reference,
    pairs_to_train_on,
)
from truetune.training.run import Run
from truetune.training.save import SaveError, save_report, save_run, try_saving
from truetune.training.setup.auto_batch_size import limit_that_fits
from truetune.training.setup.engine import gradients_for, loss_scale_for
from truetune.training.step import GradientStep, clip_whole_gradient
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
    if run.task_info and run.task_info.task.needs_reference:
        _score_with_the_reference(run, state, hooks)
    if start.checkpoint:
        stamp(run.model, run.history)
        load_checkpoint(start.checkpoint, state.checkpointer.parts)
    # A script's records may be longer than any that could be tried, so it has to ask.
    is_left_open = isinstance(run.settings, TrainSettings) and run.train.limit.tokens is not None
    is_left_open &= ranks.device.type == "cuda"
    if is_left_open or run.settings.steps.per_device_train_batch_size is AUTO:
        limit = limit_that_fits(run, gradients_for(run, replace(scale), lambda _: None))
        most = f"{limit.tokens:,} tokens" if limit.tokens else f"{limit.examples:,} examples"
        terminal.log(f"A forward pass holds up to {most}.")
        run = replace(run, train=replace(run.train, limit=limit))
    with (
        run_folder_reserved(run.settings.output, ranks),
        on_stop_signals(state.checkpointer.ask_to_stop),
    ):
        ranks.on_first(lambda: _charge_the_plan(run))
        spent = run.privacy.stored if run.privacy else Ledger()
        reset_run_folder(run.run_folder, ranks, start.step if start.continues_folder else 0, spent)
        with state.logger.watching(), hooks.during_training(state), _gc_frozen():
            if run.privacy and run.privacy.head:
                run = _fit_head(run, state, hooks)
            gradients = gradients_for(run, scale, terminal.log, state.accountant)
            _take_steps(run, gradients, state, hooks)
        statement = _save_or_checkpoint(run, state, terminal.log)
        state.average.settle()
        save_report(run, hooks.samples(), statement, terminal.log)
    return Outcome(state.logger.entries, statement)


def _score_with_the_reference(run: Run, state: TrainState, hooks: TrainingHooks) -> None:
    parts = [pairs_to_train_on(run)]
    if run.held_out:
        parts.append((run.held_out, list(range(len(run.held_out)))))
    total, done = sum(len(pairs) for _, pairs in parts), 0

    def advance(more: int) -> None:
        nonlocal done
        report(min((done := done + more) / max(total, 1), 1))

    scoring = state.logger.reporting("scoring with the reference model")
    with hooks.reference() as (model, losses_of), state.logger.watching(), scoring as report:
        assert isinstance(losses_of, PreferenceLosses)
        state.checkpointer.meta.may_differ[REFERENCE] = identify_reference(run, model, losses_of)
        for loader, pairs in parts:
            fill_ref_log_probs(model, losses_of, loader, pairs, advance)


def _fit_head(run: Run, state: TrainState, hooks: TrainingHooks) -> Run:
    """Returns the run with the clipping norm that suits the head. Epsilon does not depend on it."""
    with state.logger.reporting("fitting the head") as report:

        def advance(share: float) -> None:
            report(share)
            state.checkpointer.stop_if_told_before_a_step()

        norm = fit_private_head(run, advance)
    stamp(run.model, run.history)
    hooks.after_head(state)
    if norm is None:
        return run
    assert run.privacy
    assert state.accountant
    state.logger.log(f"The clipping norm is {norm:g}, which most gradients are below.")
    plan = replace(run.privacy, mechanism=replace(run.privacy.mechanism, max_grad_norm=norm))
    state.accountant.plan = plan
    state.checkpointer.meta.may_differ[CLIPPING_NORM] = str(norm)
    return replace(run, privacy=plan)


def _take_steps(run: Run, gradients: GradientStep, state: TrainState, hooks: TrainingHooks) -> None:
    optimizer, schedule, logger = state.optimizer, state.schedule, state.logger
    for step in run.sampler.steps_from(run.start.step):  # An empty draw is a step like any other.
        hooks.before_step(step)
        figures = {"learning_rate": float(optimizer.param_groups[0]["lr"])}
        with logger.timing():
            stats = gradients.compute(step)  # In a private run: clip, add up, charge and noise.
            if most := run.optimizer_config.max_grad_norm:
                figures["grad_norm"] = clip_whole_gradient(run.model, run.mesh, most)
            if step.number == run.start.step + 1:  # A run that fails sooner has spent nothing.
                stamp(run.model, run.history)
            with hooks.updating():
                optimizer.step()
            schedule.step()
            state.average.add_step(step.number)
            run.model.zero_grad()
        logger.after_step(step, stats, run.train.tokens_in(step.records), dict(figures))
        if not hooks.after_step(step, state):
            break
        state.checkpointer.stop_if_told(step)


def _first_state(
    run: Run, hooks: TrainingHooks, scale: LossScale, terminal: Terminal
) -> TrainState:
    model, ranks, optimizer = run.model, run.mesh.ranks, hooks.optimizer()
    schedule = hooks.schedule(optimizer)
    average = WeightAverage(model, run.settings.optimizer.average_weights)
    accountant = Accountant(run.privacy) if run.privacy else None
    parts = {
        "model": TrainedWeights(model),
        "buffer": Buffers(model),
        "optimizer": OptimizerState(model, optimizer),
        "average": average,
    }
    if run.settings.recipe.private_head:
        parts["head"] = HeadWeights(model)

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


@contextmanager
def _gc_frozen() -> Iterator[None]:
    """A traced pass makes enough objects that Python would go through every library's again."""
    if gc.get_freeze_count():  # The program has its own arrangement.
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
