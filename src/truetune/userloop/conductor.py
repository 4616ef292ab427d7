"""Turns the turns of a user's loop into private steps.

A step's records go out in pieces, one for each turn of the loop. `optimizer.step()` takes a piece
back and adds its clipped gradients up; after the last, the sum is noised and the weights move.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from truetune.errors import PrivacyError, TrainingError
from truetune.gradients.causes import Cause
from truetune.gradients.clipped import CANCELLATION
from truetune.gradients.clipped_sum import ExampleGradients
from truetune.gradients.clipping import Clipping
from truetune.userloop.collation import Collator, NotSeparable
from truetune.userloop.handout import Handout
from truetune.userloop.schedules import ScheduleHold
from truetune.userloop.trust import Comparison, Trust
from truetune.userloop.watcher import NOT_OUR_BATCH

_SKIPS_SINGLES = (
    "The loop skipped a batch of one example. truetune hands such batches out to check or to "
    "compute each example's gradient, so train on them too: remove the test of their size."
)
_NO_REPLAY = Cause(
    "in half precision each example needs a pass of its own, and this loop's loss cannot be "
    "replayed for that; without autocast, batches stay whole"
)


@dataclass
class _Doubt:
    """A piece whose gradients wait for the comparison with single examples."""

    items: list[Any]
    handout: Handout
    gradients: ExampleGradients | None
    comparison: Comparison


@dataclass
class _Step:
    pieces: deque[list[Any]]  # an empty one is a weightless filler
    most: int | None  # examples in a batch
    counted_turns: int  # the turns that schedulers may count: the same for every step
    max_norm: float
    is_noised: bool
    turns: int = 0
    sums: dict[str, Tensor] = field(default_factory=dict)
    doubt: _Doubt | None = None


# Those with a batch out whose iterator is gone: nothing else would end a trace that starts on it.
_LEFT_OUT: "WeakSet[Conductor]" = WeakSet()


def _end_stray_traces() -> None:
    for conductor in list(_LEFT_OUT):
        if conductor.handout is not None and conductor.handout.is_active:
            conductor.abandon()


class Conductor:
    def __init__(
        self,
        model: nn.Module,
        collator: Collator,
        filler: Any,
        weights: Callable[[], dict[str, nn.Parameter]],
        finish: Callable[[dict[str, Tensor], float], None],
        hold: ScheduleHold,
    ) -> None:
        """`finish` is given each step's clipped sum of the `weights`, and its clipping norm."""
        self.model, self._collator, self._filler = model, collator, filler
        self._weights, self._finish, self.hold = weights, finish, hold
        self.handout: Handout | None = None
        self._piece: list[Any] = []
        self._step: _Step | None = None
        self._trust = Trust()

    def begin(
        self, items: list[Any], most: int | None, turns: int, max_norm: float, is_noised: bool
    ) -> None:
        """Start a step on these records: in `turns` pieces, or more if one would exceed `most`."""
        count = max(turns, math.ceil(len(items) / most) if most else 1)
        ends = [math.ceil(len(items) * piece / count) for piece in range(count + 1)]
        pieces = deque(items[ends[piece] : ends[piece + 1]] for piece in range(count))
        self._step = _Step(pieces, most, turns, max_norm, is_noised)

    def batches(self) -> Iterator[Any]:
        """What is left of the current step."""
        while True:
            self._take_back_unused()
            _LEFT_OUT.discard(self)
            _end_stray_traces()
            self.hold.put_back()
            step = self._step
            if step is None or not (step.pieces or step.doubt):
                break
            mine = self.handout = (
                step.doubt.comparison.hand_out() if step.doubt else self._next(step)
            )
            if step.is_noised:
                mine.keep_draws_secret()
            try:
                yield mine.batch
            except GeneratorExit:
                if self.handout is mine and mine.is_active:  # left by `break` or an error
                    self.abandon()
                elif self.handout is mine:  # `next(iter(loader))`: a step may still follow
                    _LEFT_OUT.add(self)
                    mine.put_generators_back()
                raise
        if step is not None and step.turns:  # the last piece was skipped, which must not show
            self._complete(step)
        self._step = None

    def resume(self) -> Iterator[Any]:
        """A step that an earlier iterator left half taken. One only looked at is dropped."""
        if self._step is not None and not self._step.turns:
            self._step = None
        self.hold.look_again()
        return self.batches()

    def take_turn(self) -> bool:
        """Answer `optimizer.step()`. True if the weights moved."""
        handout, step, self.handout = self.handout, self._step, None
        if handout is None or step is None:
            raise PrivacyError(NOT_OUR_BATCH)
        try:
            handout.close()
            handout.require_trained_on()
            if step.doubt:
                step.doubt.comparison.take_back(handout)
            elif self._piece:
                self._take_back(step, self._piece, handout)
            self._settle_doubt(step)
        except BaseException:
            self._step = None
            raise
        step.turns += 1
        if step.pieces or step.doubt:
            if step.turns >= step.counted_turns:
                self.hold.hold()
            return False
        self._complete(step)
        return True

    def forget_gradients(self) -> None:
        if self.handout is not None:
            self.handout.traced.gradients.clear()
            self.handout.traced.class_weights.forget()
            self.handout.tape.forget_backward()
            self.handout.watcher.backward_calls = 0

    def abandon(self) -> None:
        handout, self.handout, self._step = self.handout, None, None
        if handout is not None:
            try:
                handout.close()
            except PrivacyError:
                handout.state.restore()

    def _next(self, step: _Step) -> Handout:
        self._piece = step.pieces.popleft()
        if len(self._piece) > 1 and self._trust.lasting_cause is None:
            try:
                batch = self._collator.assembled(self._piece)
                return Handout(
                    self.model, batch, len(self._piece), self._collator.axes, trial=False
                )
            except NotSeparable as problem:
                self._trust.withdraw(Cause(str(problem)))
        self._piece, rest = self._piece[:1], self._piece[1:]
        _one_by_one(step, rest)
        batch = self._collator(self._piece or [self._filler])
        return Handout(self.model, batch, 1, None, trial=False)

    def _take_back_unused(self) -> None:
        handout, self.handout = self.handout, None
        if handout is None:
            return
        handout.close()
        if handout.watcher.backward_calls:
            self._step = None
            raise PrivacyError(
                "The loop asked for another batch after backward() and before step() on the "
                "optimizer that make_private returned. Step after every batch; to accumulate, "
                "raise the loader's batch size and use truetune.opacus.BatchMemoryManager."
            )
        if self._step is not None and (doubt := self._step.doubt):  # a trial was skipped
            self._step.doubt = None
            if handout.traced.examples == 1 and self not in _LEFT_OUT:
                self._step = None
                raise TrainingError(_SKIPS_SINGLES)
            self._fall_back(self._step, doubt.items, Cause("the loop skips some of its batches"))

    def _take_back(self, step: _Step, items: list[Any], handout: Handout) -> None:
        traced, weights = handout.traced, self._weights()
        traced.gradients = {k: terms for k, terms in traced.gradients.items() if k in weights}
        gradients = None if traced.cause else ExampleGradients(traced)
        cause = traced.cause or (None if gradients and gradients.norms_are_tight else CANCELLATION)
        if cause or step.pieces:
            handout.state.restore()  # every example of a step meets the same model
        # Trials could not vary input that is not ours, so they would only mislead.
        if cause and (not cause.recurs or handout.watcher.used_other_input):
            self._fall_back(step, items, cause)
        elif gradients and (len(items) == 1 or self._trust.covers(handout, items)):
            self._accept(step, items, handout, gradients)
        else:
            comparison = Comparison(self.model, self._collator, items, cause, step.most)
            step.doubt = _Doubt(items, handout, gradients, comparison)

    def _settle_doubt(self, step: _Step) -> None:
        """Run the trials that the tape can; the others wait for a turn of the user's loop."""
        doubt = step.doubt
        if doubt is None:
            return
        devices = {weight.device for weight in self._weights().values() if weight.is_cuda}
        while doubt.comparison.trial is not None:
            trial = doubt.comparison.hand_out()
            with torch.random.fork_rng(devices):
                if not self._replay(doubt.handout, trial):
                    return
            doubt.comparison.take_back(trial)
        step.doubt = None
        if doubt.comparison.cause is None and doubt.gradients is not None:
            self._trust.extend(doubt.handout, doubt.items)
            self._accept(step, doubt.items, doubt.handout, doubt.gradients)
        elif doubt.comparison.cause is not None:
            self._fall_back(step, doubt.items, doubt.comparison.cause)

    def _replay(self, recorded: Handout, other: Handout) -> bool:
        self.handout = other
        try:
            try:
                recorded.tape.replay(other.inputs)
            finally:
                self.handout = None
                other.close()
        except PrivacyError:
            raise
        except Exception:  # most often a size that the user's code wrote into a constant
            other.state.restore()
            return False
        return True

    def _accept(
        self, step: _Step, items: list[Any], handout: Handout, gradients: ExampleGradients
    ) -> None:
        """Adds these records to the step, each rounded in a way that the others have no say in.

        In half precision, rounding follows a batch's shape closely enough to break the bound. So
        the batch's gradients are dropped there, and each record is replayed alone.
        """
        if len(items) == 1 or not handout.traced.trace.used_half_precision:
            gradients.clipped(Clipping(step.max_norm)).move_all_to(self._sums(step))
            return
        for done, item in enumerate(items):
            handout.state.restore()  # Every example of a step meets the same model.
            alone = Handout(self.model, self._collator([item]), 1, None, trial=False)
            if step.is_noised:
                alone.keep_draws_secret()
            if not (handout.is_replayable and self._replay(handout, alone)):
                alone.close()
                self._fall_back(step, items[done:], _NO_REPLAY)
                return
            self._take_back(step, [item], alone)

    def _fall_back(self, step: _Step, items: list[Any], cause: Cause) -> None:
        self._trust.withdraw(cause)
        _one_by_one(step, items)

    def _sums(self, step: _Step) -> dict[str, Tensor]:
        for name, weight in self._weights().items():
            if name not in step.sums:
                step.sums[name] = torch.zeros_like(weight)
        return step.sums

    def _complete(self, step: _Step) -> None:
        self._step = None
        self._finish(self._sums(step), step.max_norm)


def _one_by_one(step: _Step, items: Sequence[Any]) -> None:
    step.pieces.extendleft([item] for item in reversed(items))
