"""Turns one iteration of the loop into clipped gradients, by the quickest way that holds.

The trace is used only in a set-up in which it has been compared with the reference.
"""

import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from truetune.compat.opacus.intercept.collator import Collator, NotSeparable
from truetune.compat.opacus.intercept.loss_graph import LossGraph
from truetune.compat.opacus.intercept.replayer import LoopBatch, Replayer
from truetune.compat.opacus.intercept.tape import Attribute, Constant, tensors_of
from truetune.compat.opacus.intercept.traced_batch import TracedBatch
from truetune.errors import PrivacyError
from truetune.gradients.clipping.clippers import clipper_for
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import Clipped
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.reference import ReferencePass
from truetune.gradients.schedule import VerificationSchedule, magnitude
from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.tracing.traced_pass import TracedPass
from truetune.gradients.verification.sketches import Sketcher
from truetune.gradients.verification.trials import Findings, Trial, TrialResult, refusal, run_trials


@dataclass(frozen=True)
class Verdict:
    reason: FallbackReason | None  # why the trace of a whole batch does not hold
    holds_without_padding: bool = False


_NOT_TRACED = FallbackReason("the batch was not traced")
_FORCED = Verdict(FallbackReason('gradient_method is "reference"'))


class LoopClipper:
    """By the trace or by the reference, an example adds its own clipped gradient and no more."""

    def __init__(
        self, model: nn.Module, collator: Collator, dummy_record: Any, always_reference: bool
    ) -> None:
        self._model, self._collator, self._dummy_record = model, collator, dummy_record
        self._coverage: dict[Hashable, Coverage] = defaultdict(Coverage)
        self._fallback = _FORCED if always_reference else None
        self._seen: set[Hashable] = set()
        self._counts: set[Attribute] = set()
        self._was_half = False

    def micro_batch(self, items: list[Any], is_secret: bool) -> LoopBatch:
        singles = self._collator.each_alone(items or [self._dummy_record])
        batch = self._collator(items) if len(items) > 1 else singles[0]
        tensors, axes = tensors_of(batch), None
        if len(items) > 1:
            try:
                tensors = self._collator.separated(batch, [tensors_of(each) for each in singles])
                axes = None if self._fallback or self._was_half else self._collator.axes
            except NotSeparable as problem:
                self._fall_back(Verdict(FallbackReason(str(problem))))
        traced = TracedBatch(
            self._model, tensors, len(singles), axes, is_secret=is_secret, counts=self._counts
        )
        return LoopBatch(items, batch, singles, traced)

    def clip(
        self,
        replayer: Replayer,
        clipping: Clipping,
        trained: Container[str],
        add: Callable[[Clipped], None],
    ) -> None:
        """Only the weights named in `trained` count towards an example's norm."""

        def add_reference(current: ReferencePass) -> None:
            current.gradients = {k: v for k, v in current.gradients.items() if k in trained}
            add(current.clipped(clipping))

        def add_traced(finished: TracedPass, examples: Sequence[int]) -> bool:
            if self._trace_holds(finished.reason or replayer.reason, replayer, examples):
                finished.gradients = {k: v for k, v in finished.gradients.items() if k in trained}
                if (clipped := clipper_for(finished, clipping).clipped()).norms_are_tight:
                    add(clipped)
                    return True
            return False

        loop_batch = replayer.loop_batch
        if loop_batch.traced.reference is not None:
            if loop_batch.items:
                add_reference(loop_batch.traced.reference)
            return
        examples, own_pass = range(len(loop_batch.items)), loop_batch.traced.traced_pass
        is_new_code = replayer.signature not in self._seen
        replayer.require_replayable(is_new_code)
        if is_new_code:
            replayer.require_no_memory()
            replayer.require_no_kept_numbers()
        self._was_half = own_pass.trace.used_half_precision
        if self._was_half or self._fallback is _FORCED:
            if is_new_code:  # Examples that influence one another are refused here too.
                self._require_independence(replayer, examples)
        elif not own_pass.trace.is_single_example and add_traced(own_pass, examples):
            self._seen.add(replayer.signature)
            return
        self._seen.add(replayer.signature)
        own_pass.gradients = {}
        groups = defaultdict(list)  # The examples of a group need no padding.
        for example, tensors in enumerate(replayer.alone):
            groups[_shapes_of(tensors)].append(example)
        for group in sorted(groups.values(), key=len, reverse=True):
            may_trace = self._fallback and self._fallback.holds_without_padding
            if len(group) > 1 and may_trace and not self._was_half:
                tensors = self._collator.stacked([replayer.alone[example] for example in group])
                traced = replayer.traced(tensors, self._collator.axes, group, is_trial=False)
                if add_traced(traced.traced_pass, group):
                    continue
            for example in group:
                add_reference(replayer.reference(example))

    def _require_independence(self, replayer: Replayer, examples: Sequence[int]) -> None:
        try:
            verify(replayer, self._collator, examples, _NOT_TRACED)
        except PrivacyError:
            # A mean plus a sum looks like influence. The trace can tell, and names the line.
            verify(replayer, self._collator, examples, None)

    def _trace_holds(
        self, reason: FallbackReason | None, replayer: Replayer, examples: Sequence[int]
    ) -> bool:
        """Tells whether these examples' trace may be used, and verifies it first if that is due."""
        if reason is None and self._coverage[replayer.signature].covers(replayer, examples):
            return True
        # Trials could not vary input that is not the batch's, so they would only mislead.
        if reason and (not reason.recurs or replayer.loop_batch.traced.mode.used_other_input):
            verdict = Verdict(reason)
        else:
            verdict = verify(replayer, self._collator, examples, reason)
        if verdict.reason is None:
            self._coverage[replayer.signature].extend(replayer, examples)
        elif verdict.reason.recurs:
            self._fall_back(verdict)
        return verdict.reason is None

    def _fall_back(self, verdict: Verdict) -> None:
        if self._fallback is None or self._fallback.holds_without_padding:
            self._fallback = verdict
            unit = "length" if verdict.holds_without_padding else "example"
            warnings.warn(
                f"optimizer.step() now takes one {unit} at a time. This is exact, but slower. "
                f"The cause: {verdict.reason}",
                stacklevel=2,
            )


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
        same_axes = len(longest) == len(self.padded_to)
        within = same_axes and all(map(operator.le, longest, self.padded_to))
        return (within or not longest) and _constants(replayer.graph) <= self.constants

    def extend(self, replayer: Replayer, examples: Sequence[int]) -> None:
        self.schedule.note_verified(len(examples))
        self.constants |= _constants(replayer.graph)
        if longest := _padded_to(replayer, examples):
            same_axes = len(longest) == len(self.padded_to)
            self.padded_to = list(map(max, longest, self.padded_to)) if same_axes else longest


def _shapes_of(tensors: Sequence[Tensor]) -> tuple[int, ...]:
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
    shapes = {_shapes_of(replayer.alone[example]) for example in examples}
    return [max(sizes) for sizes in zip(*shapes, strict=False)] if len(shapes) > 1 else []


def verify(
    replayer: Replayer, collator: Collator, examples: Sequence[int], fallback: FallbackReason | None
) -> Verdict:
    """Compares these examples of the batch. Raises PrivacyError if they influence one another."""
    loop_batch = replayer.loop_batch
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
            sketches = Sketcher(trial.watched, traced.parameters).sketches(traced)
            return TrialResult(sketches, ())
        if trial.row is not None:
            tensors, chosen = collator.row(tensors, trial.row), chosen[:1]
        current, outputs = replayer.plain_trial(tensors, len(chosen))
        sketch = Sketcher([0], current.parameters).reference_sketch(current, is_half)
        return TrialResult([sketch], outputs)

    shapes = [_shapes_of(replayer.alone[example]) for example in examples]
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
        problem = "randomness from outside torch keeps the trace from being checked"
        return Verdict(FallbackReason(problem))
    if findings.padding:
        problem = "an example's result depends on the rest of the batch through the collator"
        problem += f", as with padding that is not masked: {findings.padding}"
        error = findings.trace_error
        return Verdict(FallbackReason(problem), bool(error and error.agrees))
    problem = "the loss uses the size of the batch; write mean() in place of dividing by len()"
    return Verdict(FallbackReason(f"{problem}: {findings.trace_error}"))
