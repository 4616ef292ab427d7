"""Checks a prepared run with its own collator, and decides whether its batches may be padded."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from truetune.backend.batch import Batch, LossesOf
from truetune.backend.parameters import CollectiveDesyncError
from truetune.checking.check import findings_for
from truetune.checking.report import Report, report_of
from truetune.data.batching.collate import padded
from truetune.errors import PrivacyError
from truetune.gradients.fused.kernels import FUSED_KERNELS
from truetune.gradients.verification.dry_run import DryRun
from truetune.gradients.verification.sketches import FULL_PRECISION, difference
from truetune.gradients.verification.trial_modes import in_fp32
from truetune.gradients.verification.trials import Findings
from truetune.models.dummy_inputs import DummyInputs
from truetune.models.objectives.task_loss import TaskLosses
from truetune.models.objectives.user_loss import UserLoss
from truetune.models.padding import ONE_LENGTH
from truetune.tasks.base import INPUTS
from truetune.tasks.preference import REF_LOG_PROBS
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import ProbeBatch
from truetune.training.batching.user_level import require_padding_for_users
from truetune.training.private.sharded import in_step
from truetune.training.run import Run
from truetune.training.setup.engine import memory_limit
from truetune.training.setup.fixed_shapes import (
    rounds_coarsely,
    with_fixed_shapes,
    with_recurring_shapes,
)

# Where in the records, ordered by length, the examples come from: unequal, but quick to run.
_QUANTILES = (0.0, 0.25, 0.5)
_MORE_TOKENS = 3
_USUAL_INPUTS = {
    *INPUTS,
    REF_LOG_PROBS,
    "labels",
    "position_ids",
    "start_positions",
    "end_positions",
}


class PaddingProbe:
    """Tries in fp32 whether padding changes an example's loss or gradient.

    Its answers are True if padding matters, False if not, and None if that could not be told.
    """

    def __init__(self, run: Run) -> None:
        self._run, self.dummy = run, run.train.dummy_batch().tensors
        self._losses_of = replace(run, losses_of=_in_fp32(run.losses_of)).losses_of_a_unit

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """This is a collective, inside which the ranks may ask different questions."""
        run, plain = self._run, self._losses_of
        with in_step(run.model, plain, run.mesh, self.dummy) as self._losses_of:
            yield
        self._losses_of = plain

    def on_dummy_example(self) -> bool | None:
        """Of the records, only the names and dtypes of their inputs are used."""
        run = self._run
        if run.mesh.shards is not None and not self.dummy.keys() <= _USUAL_INPUTS:
            return None  # the model might reject such values, and an error would end a sharded job
        padding = run.train.source.padding(self.dummy)
        return self.on(DummyInputs.for_model(run.model).short_example(self.dummy, padding))

    def on(self, example: Batch) -> bool | None:
        run = self._run
        padding = run.train.source.padding(example)
        longer = padded(example, padding, lambda length: length + _MORE_TOKENS)
        dry_run = DryRun(run.model, self._losses_of, FUSED_KERNELS, memory_limit(run))
        try:
            with in_fp32(run.train.device):
                alone, _ = dry_run.reference(example)
                within, _ = dry_run.reference(longer)
        except (PrivacyError, CollectiveDesyncError):
            raise
        except Exception:  # the model may well reject this example
            return None
        if alone.counts_as_zero or not alone.is_finite:
            return None
        return not replace(difference([within], [alone]), tolerance=FULL_PRECISION).agrees


def _in_fp32(losses_of: LossesOf) -> TaskLosses | UserLoss:
    losses_of = getattr(losses_of, "task_losses", losses_of)  # An audit wraps the task's losses.
    if isinstance(losses_of, UserLoss):
        return replace(losses_of, computing=replace(losses_of.computing, precision="fp32"))
    assert isinstance(losses_of, TaskLosses)
    return replace(losses_of, precision="fp32", head=None)


def check_run(run: Run) -> Report:
    try:
        findings, refused = _findings(run, thorough=True)
    except PrivacyError as error:
        return Report((str(error),))
    report = report_of(run.model, findings, refused)
    return replace(report, notes=(*report.notes, ONE_LENGTH)) if findings.padding else report


def preflight_check(run: Run, log: Callable[[str], None]) -> Run:
    """Checks a private run quickly before it starts, and settles the shapes of its passes.

    Raises PrivacyError if examples do not keep apart.
    """
    if not run.is_private:
        return run
    run = _checked(run, log)
    is_traced = run.settings.privacy.gradient_method == "auto"
    return replace(run, train=with_recurring_shapes(run)) if is_traced else run


def _checked(run: Run, log: Callable[[str], None]) -> Run:
    findings, refused = _findings(run, thorough=False)
    if refused:
        raise PrivacyError(refused)
    report = report_of(run.model, findings, refused)
    notes_on_steps = report.notes if run.sampler.steps else ()
    for line in (*notes_on_steps, *report.problems):
        log(line)
    loader, ranks = run.train, run.mesh.ranks
    casts_itself = any(each.half_precision for each in findings.alone.values())
    if ranks.all_reduce_max(rounds_coarsely(run) or casts_itself):
        loader = with_fixed_shapes(run)
    probe = PaddingProbe(run)
    with probe.in_step():
        on_dummy = probe.on_dummy_example()
    if ranks.all_reduce_max(on_dummy is None):
        loader = replace(loader, dummy_inputs=None)
    if loader.same_length or not run.train.source.padding(probe.dummy):
        return replace(run, train=loader)
    with probe.in_step():
        may_pad = _may_pad(run, loader, findings, probe, on_dummy)
    if not ranks.all_reduce_max(not may_pad):
        return replace(run, train=loader)
    require_padding_for_users(loader)
    is_known = on_dummy or findings.padding
    log(ONE_LENGTH if is_known else "Each forward pass holds one length, to be safe.")
    return replace(run, train=replace(loader, same_length=True))


def _may_pad(
    run: Run,
    loader: MicroBatchLoader,
    findings: Findings,
    probe: PaddingProbe,
    on_dummy: bool | None,
) -> bool:
    """With fixed shapes, a real record may stop the run but has no say in the answer.

    In fp32 it may forbid padding, which then changes no gradient that padding would not have.
    """
    if on_dummy:
        return False
    if loader.buckets is None:
        is_clean = findings.trace_holds or (findings.padding is None and findings.repeatable)
        return is_clean and (on_dummy is False or probe.on(_shortest(run)) is False)
    if on_dummy is None:
        return False
    if findings.padding and probe.on(_shortest(run)):
        raise PrivacyError(
            f"Padding changes the result of some records and not of others: {findings.padding}. "
            "Make the model and its loss ignore masked positions, or train in fp32."
        )
    return True


def _shortest(run: Run) -> Batch:
    return _probe_batch(run).collate([0]).on(run.train.device).tensors


def _probe_batch(run: Run) -> ProbeBatch:
    totals = run.train.lengths.sum(1)
    _, choices = np.unique(totals, return_index=True)  # one record of each length, shortest first
    choices = choices if len(choices) > len(_QUANTILES) else totals.argsort(kind="stable")
    return run.train.source.probe_batch([int(choices[int(q * len(choices))]) for q in _QUANTILES])


def _findings(run: Run, thorough: bool) -> tuple[Findings, str | None]:
    loader, few = run.train, _probe_batch(run)

    def collated(examples: Sequence[int]) -> Batch:
        return few.collate(examples).on(loader.device).tensors

    sizes = [sorted(few.shapes).index(shape) for shape in few.shapes]
    summed = not isinstance(run.losses_of, UserLoss)  # which may weight examples in any way
    with in_step(
        run.model, run.losses_of_a_unit, run.mesh, loader.dummy_batch().tensors
    ) as losses_of:
        method = run.settings.privacy.gradient_method
        dry_run = DryRun(run.model, losses_of, FUSED_KERNELS, memory_limit(run))
        return findings_for(dry_run, collated, sizes, thorough, summed, method)
