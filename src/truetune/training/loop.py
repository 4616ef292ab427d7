"""The training loop. There is one: private runs differ only in their sampler and gradients."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from truetune.models.history import stamp
from truetune.training.hooks import TrainingHooks, TrainState
from truetune.training.run import Run
from truetune.training.step import GradientStep, clip_whole_gradient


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


@_gc_frozen()
def take_steps(run: Run, gradients: GradientStep, state: TrainState, hooks: TrainingHooks) -> None:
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
