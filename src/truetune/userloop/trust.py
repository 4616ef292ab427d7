"""Whether the trace may be believed in this loop, found by comparing it with single examples."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from truetune.checking.inquiry import Findings, Seen, Trial, inquire
from truetune.checking.refusals import Attributes, refusal
from truetune.errors import PrivacyError
from truetune.gradients.causes import Cause
from truetune.gradients.comparing import is_due, samples_of
from truetune.gradients.fingerprints import magnitude, settings_of
from truetune.gradients.passes import trainable
from truetune.userloop.collation import Collator, NotSeparable, extent
from truetune.userloop.handout import Handout


@dataclass
class _Covered:
    examples: int = 0
    batches: int = 0
    constants: set[Hashable] = field(default_factory=set)
    padded_to: list[int] = field(default_factory=list)  # the longest, of each length in a record


class Trust:
    def __init__(self) -> None:
        self.lasting_cause: Cause | None = None
        self._covered: dict[Hashable, _Covered] = {}

    def covers(self, handout: Handout, items: Sequence[Any]) -> bool:
        """Much larger batches, longer padding and other code are compared anew."""
        covered = self._covered.get(_set_up(handout), _Covered())
        covered.batches += 1
        if is_due(covered.batches) or not _constants(handout) <= covered.constants:
            return False
        longest = _padded_to(items)
        within = len(longest) == len(covered.padded_to) and all(
            new <= old for new, old in zip(longest, covered.padded_to, strict=False)
        )
        return len(items) <= 2 * covered.examples and (within or not longest)

    def extend(self, handout: Handout, items: Sequence[Any]) -> None:
        covered = self._covered.setdefault(_set_up(handout), _Covered())
        covered.examples = max(covered.examples, len(items))
        covered.constants |= _constants(handout)
        if longest := _padded_to(items):
            same_fields = len(longest) == len(covered.padded_to)
            covered.padded_to = (
                list(map(max, longest, covered.padded_to)) if same_fields else longest
            )

    def withdraw(self, cause: Cause) -> None:
        if cause.recurs and self.lasting_cause is None:
            self.lasting_cause = cause
            warnings.warn(
                "The data loader now hands out one example at a time, and optimizer.step() waits "
                f"for the last of each batch. This is exact, but slower. The cause: {cause}",
                stacklevel=2,
            )


def _set_up(handout: Handout) -> Hashable:
    return handout.tape.outline, tuple(trainable(handout.model)), settings_of(handout.model)


def _constants(handout: Handout) -> set[Hashable]:
    """A term that is divided by the batch size shows only once its weight has grown."""
    numbers = handout.tape.constants if handout.tape.read_a_size else ()
    return {(name, magnitude(number)) for name, number in numbers}


def _padded_to(items: Sequence[Any]) -> list[int]:
    """Empty if these records need no padding."""
    extents = {extent(item) for item in items}
    return [max(lengths) for lengths in zip(*extents, strict=False)] if len(extents) > 1 else []


class Comparison:
    """The trials for one batch. `trial` is the next to run, and None once there is a verdict."""

    def __init__(
        self,
        model: nn.Module,
        collator: Collator,
        items: Sequence[Any],
        unproved: Cause | None,
        most: int | None,
    ) -> None:
        self._model, self._collator = model, collator
        # Collated once, so that a collator's random choices are the same in every trial.
        self._items, self._singles = items, [collator([item]) for item in items]
        self._attributes, self._batch = Attributes(model), None
        extents = [extent(item) for item in items]
        ranks = {each: k for k, each in enumerate(sorted(set(extents), key=lambda e: (sum(e), e)))}
        sizes = [ranks[each] for each in extents]
        self._inquiry = inquire(sizes, unproved=unproved, summed=False, thorough=False, most=most)
        self.trial: Trial | None = None
        self.cause: Cause | None = None
        self._prepare(next(self._inquiry))

    def _prepare(self, trial: Trial) -> None:
        items, singles = (
            [each[e] for e in trial.examples] for each in (self._items, self._singles)
        )
        try:
            self._batch = self._collator.assembled(items, singles) if items[1:] else singles[0]
            self.trial = trial
        except NotSeparable as problem:
            self.trial, self.cause = None, Cause(str(problem))

    def hand_out(self) -> Handout:
        assert self.trial is not None
        batch, count = self._batch, len(self.trial.examples)
        if self.trial.watched:
            return Handout(self._model, batch, count, self._collator.axes, True)
        batch = batch if self.trial.row is None else self._collator.rows(batch, [self.trial.row])
        return Handout(self._model, batch, 1, None, trial=True)

    def take_back(self, handout: Handout) -> None:
        assert self.trial is not None
        handout.state.restore()
        cause = handout.traced.cause
        samples = () if cause else samples_of(handout.traced, self.trial.watched or [0])
        try:
            self._prepare(self._inquiry.send(Seen(samples, handout.outputs, cause)))
        except StopIteration as end:
            self.trial, self.cause = None, self._verdict(end.value)

    def _verdict(self, findings: Findings) -> Cause | None:
        if refused := refusal(findings, self._attributes.put_back()):
            raise PrivacyError(refused)
        if findings.trace_holds or findings.unproved:
            return findings.unproved
        if not findings.repeatable:
            return Cause("randomness from outside torch keeps the trace from being checked")
        if findings.padding:
            return Cause(
                "an example's result depends on the rest of the batch through the collator, "
                f"as with padding that is not masked: {findings.padding}"
            )
        return Cause(
            "the loss uses the size of the batch; write mean() in place of dividing by len(): "
            f"{findings.trace_error}"
        )
