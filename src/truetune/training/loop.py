"""The training loop. There is one, and private runs differ only in their plan and gradients."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from truetune.backend.rng import seeded
from truetune.console import detachable_streams
from truetune.errors import InputError, TrainingError
from truetune.gradients.fast_paths import fast_paths_off
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.gradients.fused.kernels import fused_layers
from truetune.models.history import stamp
from truetune.privacy.ledger import Accountant, Ledger
from truetune.settings.options import AUTO
from truetune.training.checkpoint import store
from truetune.training.checkpoint.checkpointer import Checkpointer
from truetune.training.checkpoint.output_dir import run_folder_reserved, start_log
from truetune.training.checkpoint.resume import store_census
from truetune.training.hooks import TrainingHooks, TrainState
from truetune.training.metrics import Entry, MetricsLogger
from truetune.training.optim.loss_scale import LossScale
from truetune.training.optim.weight_averaging import WeightAverage
from truetune.training.run import Run
from truetune.training.samplers import PoissonSampler
from truetune.training.save import SaveError, save_report, save_run, try_saving
from truetune.training.setup.auto_batch_size import limit_that_fits
from truetune.training.setup.engine import engine_for
from truetune.training.setup.fp16_probe import loss_scale_for
from truetune.training.step import (
    GradientStep,
    PlainGradientStep,
    PrivateGradientStep,
    clip_whole_gradient,
)
from truetune.training.terminal import Log, Terminal


@dataclass(frozen=True)
class Outcome:
    log: list[Entry]
    statement: dict[str, Any] | None  # privacy.json, of a private run


@detachable_streams()
def train(run: Run, terminal: Terminal, hooks: TrainingHooks | None = None) -> Outcome:
    """Take the steps that the plan has left, then write the model. All ranks call this."""
    is_reference = run.is_private and run.settings.privacy.gradient_method == "reference"
    with fast_paths_off() if is_reference else nullcontext():
        return _train(run, terminal, hooks or TrainingHooks(run))


def _train(run: Run, terminal: Terminal, hooks: TrainingHooks) -> Outcome:
    start = run.start
    scale, optimizer = loss_scale_for(run), hooks.optimizer()
    schedule = hooks.schedule(optimizer)
    average = WeightAverage(run.model, run.settings.optimizer.average_weights)
    accountant = Accountant(
        run.sampler.spent if isinstance(run.sampler, PoissonSampler) else Ledger()
    )
    checkpointer, ranks = (
        Checkpointer(run, optimizer, average, scale, accountant, terminal.log),
        run.mesh.ranks,
    )
    try_saving(run)
    if start.checkpoint:
        stamp(run.model, run.history)
        store.load(start.checkpoint, run.model, optimizer, average)
    if run.settings.steps.per_device_train_batch_size is AUTO:
        limit = limit_that_fits(run, gradients_for(run, replace(scale), lambda _: None))
        terminal.log(f"A forward pass holds up to {limit.tokens:,} tokens.")
        run = replace(run, train=replace(run.train, limit=limit))
    with run_folder_reserved(run.settings.output, ranks), checkpointer.catching_stop_signals():
        ranks.on_first(lambda: _charge_the_plan(run))
        resumed_after = start.step if start.continues_folder else None
        log_file = start_log(run.run_folder, ranks, resumed_after, accountant.ledger)
        logger = MetricsLogger(run.sampler, log_file, terminal, start.step)
        state = TrainState(optimizer, schedule, average, logger, checkpointer)
        with logger.watching(), hooks.during_training(state), _gc_frozen():
            gradients = gradients_for(run, scale, terminal.log, accountant)
            _take_steps(run, gradients, state, hooks)
        statement = _save_or_checkpoint(run, state, terminal.log)
        average.settle()
        save_report(run, hooks.samples(), statement, terminal.log)
    return Outcome(logger.entries, statement)


def _charge_the_plan(run: Run) -> None:
    if run.budget_request:
        run.budget_request.enter()
    if isinstance(run.sampler, PoissonSampler):
        store_census(run.sampler.census, run.settings)


def _save_or_checkpoint(run: Run, state: TrainState, log: Log) -> dict[str, Any] | None:
    """If the model cannot be written, a checkpoint in the run folder may still keep the work."""
    taken, spent = state.logger.taken, state.checkpointer.accountant.ledger
    try:
        with state.average.in_the_model():
            return save_run(run, run.folder, taken, spent, log)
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
    if gc.get_freeze_count():  # the program has its own arrangement
        yield
        return
    gc.collect()
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _take_steps(run: Run, gradients: GradientStep, state: TrainState, hooks: TrainingHooks) -> None:
    optimizer, schedule, logger = state.optimizer, state.schedule, state.logger
    for step in run.sampler.steps_from(run.start.step):  # an empty draw is a step like any other
        hooks.before_step(step)
        loss, figures = None, {"learning_rate": float(optimizer.param_groups[0]["lr"])}
        with logger.timing():
            run.model.zero_grad()  # of whatever else was tried on the model
            while loss is None:  # fp16 may need another try, at a lower scale
                with seeded(step.seed ^ run.mesh.ranks.rank):
                    for batch in run.train.micro_batches(step.records, step.seed):  # our share
                        gradients.accumulate(batch)  # plain or clipped
                loss = gradients.finish(step)  # reduce, noise, divide
            if most := run.optimizer_config.max_grad_norm:
                figures["grad_norm"] = clip_whole_gradient(run.model, run.mesh, most)
            if step.number == run.start.step + 1:  # A run that fails sooner has spent nothing.
                stamp(run.model, run.history)
            with hooks.updating():
                optimizer.step()
            schedule.step()
            state.average.add_step(step.number)
            run.model.zero_grad()
        logger.after_step(step, loss, run.train.tokens_in(step.records), dict(figures))
        if not hooks.after_step(step, state):
            break
        state.checkpointer.stop_if_told(step)


def gradients_for(
    run: Run, scale: LossScale, log: Log, accountant: Accountant | None = None
) -> GradientStep:
    """Without an `accountant` they are for a trial, whose gradients are thrown away."""
    if not run.is_private:
        is_fp32 = run.settings.model.precision == "fp32"
        products = quick_products(run.model) if is_fp32 else nullcontext()
        return PlainGradientStep(
            run.model, run.losses_of, run.mesh, scale, partial(fused_layers, run.model, products)
        )
    assert isinstance(run.sampler, PoissonSampler)
    return PrivateGradientStep(
        run.model,
        run.losses_of_a_unit,
        run.sampler.mechanism,
        run.sampler.key,
        accountant or Accountant(Ledger()),
        run.mesh,
        scale.value,
        run.train.dummy_batch().tensors,
        log,
        engine_for(run),
    )
