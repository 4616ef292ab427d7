"""The training loop. There is one, and private runs differ only in their plan and gradients."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from safetensors import SafetensorError
from torch.optim import Optimizer

from truetune.errors import TrainingError
from truetune.models.export import export
from truetune.privacy.statement import write_statement
from truetune.training import checkpoints
from truetune.training.evaluation import HeldOut, Metrics
from truetune.training.folder import open_log, replacing_model, run_folder
from truetune.training.gradients import (
    Gradients,
    PlainGradients,
    PrivateGradients,
    clip_whole_gradient,
    require_finite_weights,
)
from truetune.training.keeping import Keeper
from truetune.training.monitor import Entry, Monitor
from truetune.training.optimizer import build_optimizer, build_schedule
from truetune.training.plan import PoissonPlan
from truetune.training.prepare import Run
from truetune.training.probing import loss_scale_for
from truetune.training.scaling import LossScale
from truetune.training.seeding import seeded
from truetune.training.terminal import Terminal


@dataclass(frozen=True)
class Outcome:
    log: list[Entry]
    statement: dict[str, Any] | None  # privacy.json, on the first rank of a private run


def train(run: Run, terminal: Terminal, compute_metrics: Metrics | None = None) -> Outcome:
    """Take the steps that the plan has left, then write the model. All ranks call this."""
    scale, optimizer = loss_scale_for(run), build_optimizer(run.model, run.recipe)
    if run.start.checkpoint:
        checkpoints.load(run.start.checkpoint, run.model, optimizer)
    held_out = HeldOut(run, run.held_out, compute_metrics) if run.held_out else None
    keeper, ranks = Keeper(run, optimizer, scale, terminal.say), run.layout.ranks
    resumed_after = run.start.step if run.start.continues_folder else None
    with keeper.catching_sigterm():
        with open_log(run.folder, ranks, resumed_after, run.start.spent) as log:
            monitor = Monitor(run.plan, run.cadence, held_out, log, terminal, run.start.step)
            with monitor.watching():
                _take_steps(run, _gradients_for(run, scale, terminal), optimizer, monitor, keeper)
        require_finite_weights(run.model, ranks)
        try:
            return Outcome(monitor.entries, _save(run))
        except (OSError, SafetensorError) as error:
            raise TrainingError(f"The model could not be saved to {run.folder}: {error}") from error


def _take_steps(
    run: Run, gradients: Gradients, optimizer: Optimizer, monitor: Monitor, keeper: Keeper
) -> None:
    schedule = build_schedule(optimizer, run.recipe, run.plan.steps, run.start.step)
    optimizer.zero_grad()  # of whatever was tried on the model since it was prepared
    for step in run.plan.steps_from(run.start.step):  # an empty draw is a step like any other
        loss = None
        while loss is None:  # fp16 may need another try, at a lower scale
            with seeded(step.dropout_seed ^ run.layout.ranks.rank):
                for batch in run.train.micro_batches(step.records):  # this rank's share
                    gradients.accumulate(batch)  # plain or clipped
            loss = gradients.finish(step)  # reduce, noise, divide
        if run.recipe.max_grad_norm:
            clip_whole_gradient(run.model, run.layout, run.recipe.max_grad_norm)
        learning_rate = float(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        monitor.after_step(step, loss, learning_rate, run.train.tokens_in(step.records))
        keeper.after_step(step)


def _gradients_for(run: Run, scale: LossScale, terminal: Terminal) -> Gradients:
    if not isinstance(run.plan, PoissonPlan):
        return PlainGradients(run.model, run.losses_of, run.layout, scale)
    filler = run.train.filler().tensors
    return PrivateGradients(
        run.model, run.losses_of, run.plan, run.layout, scale.value, filler, terminal.say
    )


def _save(run: Run) -> dict[str, Any] | None:
    plan, ranks, statement = run.plan, run.layout.ranks, None
    with ExitStack() as exits:
        staging = exits.enter_context(replacing_model(run.folder)) if ranks.is_first else None
        if staging and isinstance(plan, PoissonPlan):
            ledger = plan.ledger_after(plan.steps)
            ledger.write(run_folder(run.folder))
            insecure, notes = plan.key.is_insecure, run.privacy_notes
            statement = write_statement(
                staging, plan.mechanism, ledger, insecure_seed=insecure, notes=notes
            )
        export(run.model, run.tokenizer, run.usage, staging)
    ranks.wait()
    return statement
