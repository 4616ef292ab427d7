"""Turns one iteration of the loop into clipped gradients, by the quickest way that holds."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Sequence
from typing import Any

from torch import nn

from truetune.compat.opacus.intercept.collator import Collator, NotSeparable
from truetune.compat.opacus.intercept.replayer import LoopBatch, Replayer
from truetune.compat.opacus.intercept.structure import tensors_of
from truetune.compat.opacus.intercept.tape import Attribute
from truetune.compat.opacus.intercept.traced_batch import TracedBatch
from truetune.compat.opacus.intercept.verification import (
    Coverage,
    Verdict,
    shapes_of,
    verify,
)
from truetune.errors import PrivacyError
from truetune.gradients.clipping.clippers import clipper_for
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import Clipped
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.reference import ReferencePass
from truetune.gradients.tracing.traced_pass import TracedPass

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
        loop_batch: LoopBatch,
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
            if self._trace_holds(
                finished.reason or replayer.reason, loop_batch, replayer, examples
            ):
                finished.gradients = {k: v for k, v in finished.gradients.items() if k in trained}
                if (clipped := clipper_for(finished, clipping).clipped()).norms_are_tight:
                    add(clipped)
                    return True
            return False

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
                self._require_independence(loop_batch, replayer)
        elif not own_pass.trace.is_single_example and add_traced(own_pass, examples):
            self._seen.add(replayer.signature)
            return
        self._seen.add(replayer.signature)
        own_pass.gradients = {}
        for group in self._groups_of_one_shape(replayer):
            if len(group) > 1 and self._traces_groups:
                tensors = self._collator.stacked([replayer.alone[example] for example in group])
                traced = replayer.traced(tensors, self._collator.axes, group, is_trial=False)
                if add_traced(traced.traced_pass, group):
                    continue
            for example in group:
                add_reference(replayer.reference(example))

    def _require_independence(self, loop_batch: LoopBatch, replayer: Replayer) -> None:
        examples = range(len(loop_batch.items))
        try:
            verify(replayer, self._collator, loop_batch, examples, _NOT_TRACED)
        except PrivacyError:
            # A mean plus a sum looks like influence. The trace can tell, and names the line.
            verify(replayer, self._collator, loop_batch, examples, None)

    @property
    def _traces_groups(self) -> bool:
        return bool(self._fallback and self._fallback.holds_without_padding and not self._was_half)

    def _groups_of_one_shape(self, replayer: Replayer) -> list[list[int]]:
        groups = defaultdict(list)
        for example, tensors in enumerate(replayer.alone):
            groups[shapes_of(tensors)].append(example)
        return sorted(groups.values(), key=len, reverse=True)

    def _trace_holds(
        self,
        reason: FallbackReason | None,
        loop_batch: LoopBatch,
        replayer: Replayer,
        examples: Sequence[int],
    ) -> bool:
        """Tells whether these examples' trace may be used, and verifies it first if that is due."""
        if reason is None and self._coverage[replayer.signature].covers(replayer, examples):
            return True
        # Trials could not vary input that is not the batch's, so they would only mislead.
        if reason and (not reason.recurs or loop_batch.traced.mode.used_other_input):
            verdict = Verdict(reason)
        else:
            verdict = verify(replayer, self._collator, loop_batch, examples, reason)
        if verdict.reason is None:
            self._coverage[replayer.signature].extend(replayer, examples)
        elif verdict.reason.recurs:
            self._fall_back(verdict)
        return verdict.reason is None

    def _fall_back(self, verdict: Verdict) -> None:
        if self._fallback is None or self._fallback.holds_without_padding:
            self._fallback = verdict
            way = (
                "one length at a time" if verdict.holds_without_padding else "one example at a time"
            )
            warnings.warn(
                f"optimizer.step() now takes {way}. This is exact, but slower. "
                f"The cause: {verdict.reason}",
                stacklevel=2,
            )
