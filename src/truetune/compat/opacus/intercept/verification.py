"""Whether the trace holds in this loop, found by comparing it with the reference."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from truetune.checking.refusals import refusal
from truetune.compat.opacus.intercept.collator import Collator, NotSeparable
from truetune.compat.opacus.intercept.loss_graph import LossGraph
from truetune.compat.opacus.intercept.replayer import MicroBatch, Replayer
from truetune.compat.opacus.intercept.tape import Constant
from truetune.errors import PrivacyError
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.schedule import is_due, magnitude
from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.verification.sketches import Sketcher
from truetune.gradients.verification.trials import (
    Findings,
    Trial,
    TrialResult,
    run_trials,
)

Shapes = tuple[int, ...]


@dataclass(frozen=True)
class Verdict:
    cause: FallbackReason | None  # why the trace of a whole batch does not hold
    holds_without_padding: bool = False


@dataclass
class _Covered:
    examples: int = 0
    batches: int = 0
    constants: set[Hashable] = field(default_factory=set)
    padded_to: list[int] = field(default_factory=list)  # the longest, of each axis of a record


class VerificationSchedule:
    """Much larger batches, longer padding and other code are compared anew."""

    def __init__(self) -> None:
        self._covered: dict[Hashable, _Covered] = {}

    def covers(self, replayer: Replayer, examples: Sequence[int]) -> bool:
        covered = self._covered.setdefault(replayer.set_up, _Covered())
        covered.batches += 1
        if is_due(covered.batches) or not _constants(replayer.graph) <= covered.constants:
            return False
        longest = _padded_to(replayer, examples)
        within = len(longest) == len(covered.padded_to) and all(
            new <= old for new, old in zip(longest, covered.padded_to, strict=False)
        )
        return len(examples) <= 2 * covered.examples and (within or not longest)

    def extend(self, replayer: Replayer, examples: Sequence[int]) -> None:
        covered = self._covered[replayer.set_up]
        covered.examples = max(covered.examples, len(examples))
        covered.constants |= _constants(replayer.graph)
        if longest := _padded_to(replayer, examples):
            same_axes = len(longest) == len(covered.padded_to)
            covered.padded_to = list(map(max, longest, covered.padded_to)) if same_axes else longest


def shapes_of(tensors: Sequence[Tensor]) -> Shapes:
    """Records with equal ones need no padding."""
    return tuple(size for tensor in tensors for size in tensor.shape)


def _constants(graph: LossGraph) -> set[Hashable]:
    """A term that is divided by the batch size shows only once its weight has grown."""
    found: set[Hashable] = set()
    for entry in graph.entries if graph.sizes else ():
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
    taken: MicroBatch,
    examples: Sequence[int],
    fallback: FallbackReason | None,
) -> Verdict:
    """Compares these examples of `taken`. Raises PrivacyError if they influence one another."""
    is_half = taken.traced.traced.trace.used_half_precision

    def run(trial: Trial) -> TrialResult:
        chosen = [examples[place] for place in trial.examples]
        tensors = replayer.alone[chosen[0]]
        if len(chosen) > 1:
            batch = collator([taken.items[example] for example in chosen])
            tensors = collator.separated(batch, [replayer.alone[example] for example in chosen])
        if trial.watched:
            traced = replayer.traced(tensors, collator.axes, chosen, is_trial=True).traced
            return TrialResult(
                () if traced.cause else Sketcher(trial.watched, traced.parameters).sketches(traced),
                (),
                traced.cause,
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
    most = len(taken.items)  # The batch may be all that fits in memory.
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
        cause = FallbackReason(f"{problem}, as with padding that is not masked: {findings.padding}")
        return Verdict(cause, bool(findings.trace_error and findings.trace_error.agrees))
    problem = "the loss uses the size of the batch; write mean() in place of dividing by len()"
    return Verdict(FallbackReason(f"{problem}: {findings.trace_error}"))
