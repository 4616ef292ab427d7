"""Check a prepared run, with its own collator."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from truetune.checking.check import findings_for, report_of
from truetune.checking.inquiry import Findings
from truetune.checking.report import Report
from truetune.errors import PrivacyError
from truetune.gradients.passes import Batch
from truetune.models.own_loss import OwnLoss
from truetune.models.padding import ONE_LENGTH
from truetune.training.people import require_padding_for_users
from truetune.training.run import Run
from truetune.training.sharded import in_step

# Where in the records, ordered by length, the examples come from: unequal, but quick to run.
_QUANTILES = (0.0, 0.25, 0.5)


def check_run(run: Run) -> Report:
    try:
        findings, refused = _findings(run, thorough=True)
    except PrivacyError as error:
        return Report((str(error),))
    report = report_of(run.model, findings, refused)
    return replace(report, notes=(*report.notes, ONE_LENGTH)) if findings.padding else report


def cleared_for_training(run: Run, say: Callable[[str], None]) -> Run:
    """The quick check before a private run. Raises PrivacyError if examples do not keep apart."""
    if not run.is_private:
        return run
    findings, refused = _findings(run, thorough=False)
    if refused:
        raise PrivacyError(refused)
    report = report_of(run.model, findings, refused)
    for line in (*report.notes, *report.problems):
        say(line)
    may_pad = findings.trace_holds or (findings.padding is None and findings.repeatable)
    if not run.layout.ranks.most(not may_pad) or run.train.same_length:
        return run
    require_padding_for_users(run.train)
    say(ONE_LENGTH if findings.padding else "Each forward pass holds one length, to be safe.")
    return replace(run, train=replace(run.train, same_length=True))


def _findings(run: Run, thorough: bool) -> tuple[Findings, str | None]:
    feed = run.train
    totals = feed.lengths.sum(1)
    _, choices = np.unique(totals, return_index=True)  # one record of each length, shortest first
    choices = choices if len(choices) > len(_QUANTILES) else totals.argsort(kind="stable")
    few = feed.source.specimens([int(choices[int(q * len(choices))]) for q in _QUANTILES])

    def collated(examples: Sequence[int]) -> Batch:
        return few.collate(examples).on(feed.device).tensors

    sizes = [sorted(few.shapes).index(shape) for shape in few.shapes]
    summed = not isinstance(run.losses_of, OwnLoss)  # which may weight examples in any way
    with in_step(run.model, run.losses_of_a_unit, run.layout, feed.filler().tensors) as losses_of:
        return findings_for(run.model, losses_of, collated, sizes, thorough, summed)
