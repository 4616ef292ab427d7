"""`truetune.check`: run a set-up beside the plain loop, and leave the model as it was."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from truetune.backend.batch import Batch, LossesOf, LossShapeError, pick, size_of
from truetune.backend.parameters import CollectiveDesyncError, trainable
from truetune.backend.rng import RandomState
from truetune.checking import silent_failures
from truetune.checking.refusals import Attributes, refusal
from truetune.checking.report import Report
from truetune.checking.unpadding import Unpadding
from truetune.errors import PrivacyError
from truetune.gradients.api import check_method
from truetune.gradients.batch_of_one import BatchOfOneError, explain_failure
from truetune.gradients.engine import REFERENCE_ASKED_FOR
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.fast_paths import GradientMethod
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.hub_kernels import disable_hub_kernels
from truetune.gradients.preconditions import check_batch, check_model
from truetune.gradients.state.guard import StateGuard
from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.traced_engine import CHANGES_AFTER_A_READ
from truetune.gradients.tracing.model_state import SuspectedStateLeak
from truetune.gradients.verification.dry_run import DryRun
from truetune.gradients.verification.trials import (
    Findings,
    Trial,
    TrialResult,
    run_trials,
    verification_trials,
)

Collate = Callable[[Sequence[int]], Batch]

MOST_EXAMPLES = 8


def check(
    model: nn.Module, losses_of: LossesOf, batch: Batch, *, gradient_method: GradientMethod = "auto"
) -> Report:
    """Whether private training of this set-up would give each example's own gradient.

    Takes the arguments of `backward_clipped`, and runs the first few examples alone and together
    with randomness off. Padding is told from `batch["attention_mask"]` or `batch["mask"]`.
    """
    check_method(gradient_method)
    disable_hub_kernels(model)
    check_batch(batch)
    if size_of(batch) < 2:
        raise ValueError("check needs at least two examples, to see whether they keep apart.")
    if not trainable(model):
        return Report((*silent_failures.adapter_problems(model), "No weight is trainable."))
    few = pick(batch, range(min(size_of(batch), MOST_EXAMPLES)))
    dry_run = DryRun(model, losses_of, FUSED_KERNELS)
    try:
        findings, refused = _inquire_unpadded(dry_run, few, gradient_method)
        _, losses = dry_run.reference(few)
    except (PrivacyError, BatchOfOneError) as error:
        return Report((str(error),))
    report = report_of(model, findings, refused)
    problems = [*report.problems, *silent_failures.target_problems(batch, losses, findings.alone)]
    if findings.padding is not None:
        problems.append(
            f"Padding changes an example's result: {findings.padding}. One long record would move "
            "everybody's gradient. Mask the padding and put it on the right, or pad every batch to "
            "one fixed length."
        )
    return replace(report, problems=tuple(problems))


def _inquire_unpadded(
    dry_run: DryRun, batch: Batch, method: GradientMethod
) -> tuple[Findings, str | None]:
    collate = Unpadding(batch)
    try:
        return findings_for(dry_run, collate, collate.sizes, thorough=True, method=method)
    except (PrivacyError, BatchOfOneError):
        raise
    except (RuntimeError, ValueError, IndexError):  # a model may take one length only
        if len(set(collate.sizes)) == 1:
            raise
    collate = Unpadding(batch, trims=False)
    return findings_for(dry_run, collate, collate.sizes, thorough=True, method=method)


def findings_for(
    dry_run: DryRun,
    collate: Collate,
    sizes: Sequence[int],
    thorough: bool,
    summed: bool = True,
    method: GradientMethod = "auto",
) -> tuple[Findings, str | None]:
    """What the trials show, and the refusal that follows from it, if any."""

    def run(trial: Trial) -> TrialResult:
        batch = collate(trial.examples)
        if trial.watched:
            return _traced(dry_run, batch, trial.watched)
        batch = batch if trial.row is None else pick(batch, [trial.row])
        sample, losses = dry_run.reference(batch)
        return TrialResult([sample], [losses.cpu()] if summed else [])

    model, is_reference = dry_run.model, method == "reference"
    check_model(model)
    _try_the_guard(model, dry_run.losses_of, collate((0, len(sizes) - 1)), is_reference)
    attributes, snapshot = Attributes(model), Snapshot(model)
    unproved = FallbackReason(REFERENCE_ASKED_FOR) if is_reference else None
    try:
        findings = run_trials(
            verification_trials(sizes, unproved=unproved, summed=summed, thorough=thorough), run
        )
    finally:
        changed = attributes.put_back()
        snapshot.restore()
    # A refusal starts with the place that the trace gave up at, and the reference knows none.
    return findings, refusal(
        replace(findings, unproved=None) if is_reference else findings, changed
    )


def _try_the_guard(
    model: nn.Module, losses_of: LossesOf, batch: Batch, probes_outside_state: bool
) -> None:
    """Raise what the reference would, and leave the model and the random generators alone."""
    guard, generators = StateGuard(model, losses_of, batch, set()), RandomState(model)
    try:
        for row in range(size_of(batch)):
            try:
                guard.run([row], keeps_gradients=False)
            except Exception as error:
                explain_failure(error, guard, row)
                raise
        if probes_outside_state:
            guard.refuse_outside_state()
    finally:
        guard.snapshot.restore()
        generators.restore()


def _traced(dry_run: DryRun, batch: Batch, watched: Sequence[int]) -> TrialResult:
    try:
        traced, samples = dry_run.traced(batch, watched)
        if traced.cause and (traced.cause.source or "").startswith("the backward pass"):
            # In this mode autograd remembers the forward line behind each backward operator.
            with torch.autograd.set_detect_anomaly(True, check_nan=False):
                traced, samples = dry_run.traced(batch, watched)
    except SuspectedStateLeak as doubt:  # The reference has found that the change holds no data.
        return TrialResult((), cause=doubt.read or CHANGES_AFTER_A_READ)
    except (PrivacyError, LossShapeError, CollectiveDesyncError):
        raise
    except Exception as error:  # if the fault is the model's, a plain pass raises it again
        return TrialResult(
            (), cause=FallbackReason(f"the batch raised {type(error).__name__}: {error}")
        )
    return TrialResult(samples, cause=traced.cause)


def report_of(model: nn.Module, findings: Findings, refused: str | None) -> Report:
    """Everything but padding and targets, which depend on who collates."""
    samples, error = list(findings.alone.values()), findings.trace_error
    problems = [refused] if refused else []
    notes = list(silent_failures.weight_notes(samples))
    reason = str(findings.unproved) if findings.unproved else None
    if not findings.repeatable and not refused:
        reason = reason or "the trace cannot be compared with the loop"
        notes.append(
            "The same example gave two different gradients, so nothing could be compared. Turn off "
            "randomness that does not come from torch, and check again."
        )
    elif error is not None and not error.agrees:
        reason = f"an example gets another result in a batch than alone: {error}"
        if not refused:
            problems.append(
                f"The trace disagrees with the loop: {error}. The loop will be used, which is "
                "right but slow. This is a fault in truetune: please report it."
            )
    problems += [
        *silent_failures.adapter_problems(model),
        *silent_failures.weight_problems(samples),
    ]
    return Report(
        problems=tuple(problems),
        notes=tuple(notes),
        method="loop" if reason else "trace",
        reason=reason,
        examples_mix=findings.influence is not None if findings.repeatable else None,
        errors=error.parameters if error and findings.repeatable else {},
    )
