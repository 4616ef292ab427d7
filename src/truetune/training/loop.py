"""The training loop. There is one, and private runs differ only in their plan and gradients."""

from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError
from torch import nn

from truetune.errors import TrainingError
from truetune.models.export import export
from truetune.privacy.statement import write_statement
from truetune.training.folder import open_log, replacing_model
from truetune.training.gradients import (
    Gradients,
    PlainGradients,
    PrivateGradients,
    require_finite_weights,
)
from truetune.training.monitor import Entry, HeldOut, Monitor
from truetune.training.optimizer import build_optimizer, build_schedule
from truetune.training.plan import PoissonPlan
from truetune.training.prepare import Run
from truetune.training.seeding import seeded
from truetune.training.terminal import Terminal


@dataclass(frozen=True)
class Outcome:
    log: list[Entry]
    statement: dict[str, Any] | None  # privacy.json, for a private run


def train(run: Run, terminal: Terminal) -> Outcome:
    """Take every step of the plan, then write the model. A failed run writes only its log."""
    held_out = HeldOut(run.model, run.losses_of, run.held_out) if run.held_out else None
    with open_log(run.folder) as log:
        monitor = Monitor(run.plan, run.cadence, held_out, log, terminal)
        with monitor.watching():
            taken = _take_steps(run, _gradients_for(run, terminal), monitor)
    require_finite_weights(run.model)
    try:
        return Outcome(monitor.entries, _save(run, taken))
    except (OSError, SafetensorError) as error:
        raise TrainingError(f"The model could not be saved to {run.folder}: {error}") from error


def _take_steps(run: Run, gradients: Gradients, monitor: Monitor) -> int:
    optimizer = build_optimizer(run.model, run.recipe)
    schedule = build_schedule(optimizer, run.recipe, run.plan.steps)
    optimizer.zero_grad()  # of whatever was tried on the model since it was prepared
    taken = 0
    for step in run.plan.steps_from(taken):  # an empty draw is a step like any other
        with seeded(step.dropout_seed):
            for batch in run.train.micro_batches(step.records):
                gradients.accumulate(batch)  # plain or clipped
        loss = gradients.finish(step)  # noise, divide
        if run.recipe.max_grad_norm:
            nn.utils.clip_grad_norm_(run.model.parameters(), run.recipe.max_grad_norm)
        learning_rate = float(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        taken += 1
        monitor.after_step(step, loss, learning_rate, run.train.tokens_in(step.records))
    return taken


def _gradients_for(run: Run, terminal: Terminal) -> Gradients:
    if isinstance(run.plan, PoissonPlan):
        return PrivateGradients(run.model, run.losses_of, run.plan, terminal.say)
    return PlainGradients(run.model, run.losses_of)


def _save(run: Run, taken: int) -> dict[str, Any] | None:
    with replacing_model(run.folder) as staging:
        export(run.model, run.tokenizer, run.usage, staging)
        if not isinstance(run.plan, PoissonPlan):
            return None
        insecure, notes = run.plan.key.is_insecure, run.privacy_notes
        return write_statement(
            staging, run.plan.mechanism, taken, insecure_seed=insecure, notes=notes
        )
