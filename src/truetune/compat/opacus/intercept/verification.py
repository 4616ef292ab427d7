"""Verifies that the trace holds in this loop, by comparing it with the reference."""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from truetune.compat.opacus.intercept.collator import Collator, NotSeparable
from truetune.compat.opacus.intercept.loss_graph import LossGraph
from truetune.compat.opacus.intercept.replayer import LoopBatch, Replayer
from truetune.compat.opacus.intercept.tape import Constant
from truetune.errors import PrivacyError
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.schedule import VerificationSchedule, magnitude
from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.verification.sketches import Sketcher
from truetune.gradients.verification.trials import Findings, Trial, TrialResult, refusal, run_trials

Shapes = tuple[int, ...]


@dataclass(frozen=True)
class Verdict:
    reason: FallbackReason | None  # why the trace of a whole batch does not hold
    holds_without_padding: bool = False


@dataclass
class Coverage:
    """Records what one set-up's comparisons cover. Longer padding and new constants need more."""

    schedule: VerificationSchedule = field(default_factory=lambda: VerificationSchedule(growth=2))
    constants: set[Hashable] = field(default_factory=set)
    padded_to: list[int] = field(default_factory=list)  # the longest, of each axis of a record

    def covers(self, replayer: Replayer, examples: Sequence[int]) -> bool:
        if self.schedule.must_verify(len(examples)):
            return False
        longest = _padded_to(replayer, examples)
        within = len(longest) == len(self.padded_to) and all(
            map(operator.le, longest, self.padded_to)
        )
        return (within or not longest) and _constants(replayer.graph) <= self.constants

    def extend(self, replayer: Replayer, examples: Sequence[int]) -> None:
        self.schedule.note_verified(len(examples))
        self.constants |= _constants(replayer.graph)
        if longest := _padded_to(replayer, examples):
            same_axes = len(longest) == len(self.padded_to)
            self.padded_to = list(map(max, longest, self.padded_to)) if same_axes else longest


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    """Records with equal shapes need no padding."""
    return tuple(size for tensor in tensors for size in tensor.shape)


def _constants(graph: LossGraph) -> set[Hashable]:
    """A term that is divided by the batch size shows only once its weight has grown."""
    found: set[Hashable] = set()
    if not graph.sizes:
        return found
    for entry in graph.entries:
        for place, leaf in enumerate(entry.leaves):
            if isinstance(leaf, Constant) and leaf.version is None and leaf.tensor.numel() == 1:
                leaf = leaf.tensor.item()
            is_factor = type(leaf) is int and entry.name.strip("_").endswith(("mul", "div"))
            if (isinstance(leaf, float) or is_factor) and (entry, place) not in graph.sizes:
                found.add((entry.name, magnitude(leaf)))
    return found


def _padded_to(replayer: Replayer, examples: Sequence[int]) -> list[int]:
    shapes = {shapes_of(replayer.alone[example]) for example in examples}
    return [max(sizes) for sizes in zip(*shapes, strict=False)] if len(shapes) > 1 else []


def verify(
    replayer: Replayer,
    collator: Collator,
    loop_batch: LoopBatch,
    examples: Sequence[int],
    fallback: FallbackReason | None,
) -> Verdict:
    """Compares these examples of the batch. Raises PrivacyError if they influence one another."""
    is_half = loop_batch.traced.traced_pass.trace.used_half_precision

    def run(trial: Trial) -> TrialResult:
        chosen = [examples[place] for place in trial.examples]
        tensors = replayer.alone[chosen[0]]
        if len(chosen) > 1:
            batch = collator([loop_batch.items[example] for example in chosen])
            tensors = collator.separated(batch, [replayer.alone[example] for example in chosen])
        if trial.watched:
            traced = replayer.traced(tensors, collator.axes, chosen, is_trial=True).traced_pass
            if traced.reason:
                return TrialResult((), (), traced.reason)
            return TrialResult(
                Sketcher(trial.watched, traced.parameters).sketches(traced), (), None
            )
        if trial.row is not None:
            tensors, chosen = collator.row(tensors, trial.row), chosen[:1]
        current, outputs = replayer.plain_trial(tensors, len(chosen))
        return TrialResult(
            [Sketcher([0], current.parameters).reference_sketch(current, is_half)], outputs
        )

    shapes = [shapes_of(replayer.alone[example]) for example in examples]
    order = sorted(set(shapes), key=lambda each: (sum(each), each))
    sizes = [order.index(each) for each in shapes]
    snapshot = Snapshot(replayer.model)
    most = len(loop_batch.items)  # The batch may be all that fits in memory.
    try:
        findings = run_trials(
            run, sizes, fallback=fallback, summed=False, thorough=False, most=most
        )
    except NotSeparable as problem:
        return Verdict(FallbackReason(str(problem)))
    refused = refusal(findings, snapshot)
    snapshot.restore()
    if refused:
        raise PrivacyError(refused)
    return _verdict(findings)


def _verdict(findings: Findings) -> Verdict:
    if findings.trace_holds or findings.fallback:
        return Verdict(findings.fallback)
    if not findings.repeatable:
        return Verdict(
            FallbackReason("randomness from outside torch keeps the trace from being checked")
        )
    if findings.padding:
        problem = "an example's result depends on the rest of the batch through the collator"
        reason = FallbackReason(
            f"{problem}, as with padding that is not masked: {findings.padding}"
        )
        return Verdict(reason, bool(findings.trace_error and findings.trace_error.agrees))
    problem = "the loss uses the size of the batch; write mean() in place of dividing by len()"
    return Verdict(FallbackReason(f"{problem}: {findings.trace_error}"))
