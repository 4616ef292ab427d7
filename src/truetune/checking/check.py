"""`truetune.check` runs a set-up beside the reference, and leaves the model as it was."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf, pick, size_of
from truetune.backend.parameters import trainable
from truetune.backend.rng import RandomState
from truetune.checking.report import Report, adapter_problems, report_of, target_problems
from truetune.errors import PrivacyError
from truetune.gradients.api import check_method
from truetune.gradients.batch_of_one import BatchOfOneError, explain_failure
from truetune.gradients.engine import REFERENCE_ASKED_FOR
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.fast_paths import GradientMethod
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.preconditions import check_batch, check_model, disable_hub_kernels
from truetune.gradients.state.guard import StateGuard
from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.verification.dry_run import Collate, DryRun, fallback_reason_of
from truetune.gradients.verification.trials import (
    Findings,
    Trial,
    TrialResult,
    refusal,
    run_trials,
)

MOST_EXAMPLES = 8


def check(
    model: nn.Module, losses_of: LossesOf, batch: Batch, *, gradient_method: GradientMethod = "auto"
) -> Report:
    """Tells whether private training of this set-up would give each example's own gradient.

    Takes the arguments of `backward_clipped`, and runs the first few examples alone and together
    with randomness off. Padding is told from `batch["attention_mask"]` or `batch["mask"]`.
    """
    check_method(gradient_method)
    disable_hub_kernels(model)
    check_batch(batch)
    if size_of(batch) < 2:
        raise ValueError("check needs at least two examples, to see whether they keep apart.")
    if not trainable(model):
        return Report((*adapter_problems(model), "No weight is trainable."))
    few = pick(batch, range(min(size_of(batch), MOST_EXAMPLES)))
    dry_run = DryRun(model, losses_of, FUSED_KERNELS)
    try:
        findings, refused = _findings_unpadded(dry_run, few, gradient_method)
        _, losses = dry_run.reference(few)
    except (PrivacyError, BatchOfOneError) as error:
        return Report((str(error),))
    report = report_of(model, findings, refused)
    problems = [*report.problems, *target_problems(batch, losses, findings.alone)]
    if findings.padding is not None:
        problems.append(
            f"Padding changes an example's result: {findings.padding}. One long record would move "
            "everybody's gradient. Mask the padding and put it on the right, or pad every batch to "
            "one fixed length."
        )
    return replace(report, problems=tuple(problems))


def _findings_unpadded(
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
    """Returns what the trials show, and the refusal that follows from it, if any."""

    def run(trial: Trial) -> TrialResult:
        if trial.watched:
            return _traced_trial(dry_run, trial, collate)
        result = dry_run.trial(trial, collate)
        return result if summed else replace(result, outputs=())

    model, is_reference = dry_run.model, method == "reference"
    check_model(model)
    _try_the_guard(model, dry_run.losses_of, collate((0, len(sizes) - 1)), is_reference)
    snapshot = Snapshot(model)
    fallback = FallbackReason(REFERENCE_ASKED_FOR) if is_reference else None
    try:
        findings = run_trials(run, sizes, fallback=fallback, summed=summed, thorough=thorough)
        # A refusal starts with the place that the trace gave up at, and the reference knows none.
        return findings, refusal(
            replace(findings, fallback=None) if is_reference else findings, snapshot
        )
    finally:
        snapshot.restore()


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


def _traced_trial(dry_run: DryRun, trial: Trial, collate: Collate) -> TrialResult:
    try:
        result = dry_run.trial(trial, collate)
        if result.reason and (result.reason.source or "").startswith("the backward pass"):
            # In this mode autograd remembers the forward line behind each backward operator.
            with torch.autograd.set_detect_anomaly(True, check_nan=False):
                result = dry_run.trial(trial, collate)
    except Exception as error:
        return TrialResult((), reason=fallback_reason_of(error))
    return result


_MASK_NAMES = ("attention_mask", "mask")


class Unpadding:
    """Picks rows as a collator would have padded them, going by the batch's mask."""

    def __init__(self, batch: Batch, trims: bool = True) -> None:
        self._batch = batch
        self._mask = _padding_mask(batch) if trims else None
        self._padded = [] if self._mask is None else _padded_like(batch, self._mask)

    @property
    def sizes(self) -> list[int]:
        return [1] * size_of(self._batch) if self._mask is None else self._mask.sum(1).tolist()

    def __call__(self, examples: Sequence[int]) -> Batch:
        picked = pick(self._batch, examples)
        if self._mask is None:
            return picked
        used = self._mask[list(examples)].any(0).nonzero()
        span = slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(None)
        return picked | {name: picked[name][:, span] for name in self._padded}


def _padding_mask(batch: Batch) -> Tensor | None:
    """Returns None also if no example fills the batch: a fixed length is then part of each."""
    mask = next((batch[name] for name in _MASK_NAMES if name in batch), None)
    if mask is None or mask.ndim != 2 or not ((mask == 0) | (mask == 1)).all():
        return None
    return mask.bool() if mask.bool().all(1).any() else None


def _padded_like(batch: Batch, mask: Tensor) -> list[str]:
    """Names the tensors as long as the mask that hold one padding value wherever it is off."""
    return [
        name
        for name, tensor in batch.items()
        if tensor.shape[:2] == mask.shape and len(tensor[~mask.to(tensor.device)].unique()) <= 1
    ]
