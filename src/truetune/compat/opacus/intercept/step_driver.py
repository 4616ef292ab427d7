"""Groups the iterations of a user's loop into DP-SGD steps.

Every step takes the same number of iterations, whatever was drawn, so nothing that the loop counts
or schedules depends on the data. `optimizer.step()` adds one micro-batch's clipped gradients to
the step's sum. After the last one, the sum is noised and the weights move.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from truetune.compat.opacus.intercept.clipper import LoopClipper
from truetune.compat.opacus.intercept.loss_graph import KnownSizes
from truetune.compat.opacus.intercept.replayer import MicroBatch, Replayer
from truetune.compat.opacus.intercept.structure import other_values, with_tensors
from truetune.compat.opacus.intercept.traced_batch import TracedBatch
from truetune.compat.opacus.sums import StepSums
from truetune.errors import PrivacyError
from truetune.gradients.clipping.core import Clipping

_NOT_OUR_BATCH = (
    "This step's loss does not come from the batch that the private data loader gave last, so it "
    "was not sampled as the accountant assumes. Train on each batch of the loader that "
    "make_private returned, and on nothing else, before asking for the next. If the loop makes its "
    "tensors from the batch's text or arrays, do that in collate_fn."
)
_ACCUMULATES = (
    "The loop asked for another batch after backward() and before step() on the optimizer that "
    "make_private returned. Step after every batch; to accumulate, raise the loader's batch size "
    "and use truetune.opacus.BatchMemoryManager."
)
_SKIPS = (
    "The loop skipped a batch that it had looked at. One record could then remove a whole step "
    "with its noise, and epsilon would not hold. Call backward() and step() on every batch: an "
    "example that is not finite counts as zero. To only evaluate, use torch.no_grad()."
)


@dataclass
class Step:
    micro_batches: deque[list[Any]]  # the records of those that are still to come
    iterations: int
    clipping: Clipping
    is_noised: bool
    is_begun: bool = False


@dataclass
class _Epoch:
    has_stepped: bool = False
    has_skipped: bool = False


# These have a batch out whose iterator is gone, so nothing else would end a trace on it.
_LEFT_OUT: "WeakSet[StepDriver]" = WeakSet()


class StepDriver:
    def __init__(
        self,
        clipper: LoopClipper,
        sums: StepSums,
        finish: Callable[[dict[str, Tensor], Clipping], None],
    ) -> None:
        """`finish` is given each step's clipped sum over all ranks, and how it was clipped."""
        self._clipper, self._sums, self._finish = clipper, sums, finish
        self.active: TracedBatch | None = None  # the batch that the model's hooks report to
        self._out: MicroBatch | None = None
        self._step: Step | None = None
        self._epoch = _Epoch()
        self._broke_off = False  # The last epoch was ended by a test of a batch's values.
        self._known: KnownSizes = {}

    def batches(self, steps: Iterator[Step], iterations: int, count: int) -> Iterator[Any]:
        """Exactly `count` batches. It goes on with a step that an earlier iterator left begun."""
        self._take_back_unused(is_skipped=False)
        broke_off, self._broke_off = self._broke_off, False
        if broke_off:
            raise PrivacyError(_SKIPS)
        if self._step and not (self._step.is_begun and self._step.iterations == iterations):
            self._step = None
        self._epoch = _Epoch()
        for _ in range(count):
            for driver in list(_LEFT_OUT):
                if driver.active is not None and driver.active.is_active:
                    driver.abandon()
            if not (self._step and self._step.micro_batches):
                self._step = next(steps)
                self._sums.clear()
            self._sums.reshard()
            step = self._step
            out = self._out = self._clipper.micro_batch(step.micro_batches[0], step.is_noised)
            self.active = out.traced
            try:
                yield with_tensors(out.batch, out.traced.inputs)
            except GeneratorExit:
                self._on_exit(out)
                raise
            self._take_back_unused(is_skipped=True)

    def on_optimizer_step(self) -> bool:
        """True if the weights moved."""
        out, step = self._out, self._step
        if out is None or step is None:
            raise PrivacyError(_NOT_OUR_BATCH)
        self._out = self.active = self._step = None  # After an error the step is dropped whole.
        _LEFT_OUT.discard(self)
        out.traced.close()
        self._require_trained_on(out.traced)
        is_last = len(step.micro_batches) == 1
        self._clip(out, step)
        if not is_last:
            out.traced.state.restore()  # Every example of a step meets the same model.
            out.traced.keep_installed_hooks()
        step.micro_batches.popleft()
        step.is_begun = self._epoch.has_stepped = True
        if is_last:
            self._finish(self._sums.take(), step.clipping)
        else:
            self._step = step
        return is_last

    def forget_gradients(self) -> None:
        if self.active is not None:
            self.active.forget_gradients()

    def abandon(self) -> None:
        out, self._out, self.active, self._step = self._out, None, None, None
        _LEFT_OUT.discard(self)
        if out is not None:
            try:
                out.traced.close()
            except PrivacyError:
                out.traced.state.restore()

    def _clip(self, out: MicroBatch, step: Step) -> None:
        def set_active(batch: TracedBatch | None) -> None:
            self.active = batch

        sums = self._sums
        sums.reshard()
        with (
            Replayer(out, self._known, step.is_noised, sums.before_pass, set_active) as replayer,
            sums.in_lockstep(replayer.idle),
        ):
            self._clipper.clip(out, replayer, step.clipping, sums.names(), sums.add)
        sums.reshard()

    def _require_trained_on(self, batch: TracedBatch) -> None:
        if self._epoch.has_skipped or (batch.has_graph and not batch.mode.backward_calls):
            raise PrivacyError(_SKIPS)
        # One example may leave torch and come back, since its loss is never replayed.
        may_have_left = batch.examples == 1 and (batch.tape.has_read or not batch.inputs)
        if not batch.mode.backward_calls or not (batch.mode.used_the_batch or may_have_left):
            raise PrivacyError(_NOT_OUR_BATCH)

    def _on_exit(self, out: MicroBatch) -> None:
        if self._out is not out:
            return
        if out.traced.is_active:  # The loop was left by `break` or an error.
            self._broke_off = out.traced.has_graph and out.traced.tape.has_tested
            self.abandon()
        else:  # After `next(iter(loader))`, a step may still follow.
            _LEFT_OUT.add(self)
            out.traced.leave_out()

    def _take_back_unused(self, is_skipped: bool) -> None:
        """A batch that got no step. That is harmless only if no record can have caused it."""
        out, self._out, self.active, step = self._out, None, None, self._step
        _LEFT_OUT.discard(self)
        if out is None or step is None:
            return
        batch, self._step = out.traced, None
        batch.close()
        if is_skipped and batch.mode.backward_calls:
            raise PrivacyError(_ACCUMULATES)
        was_judged = batch.has_graph and batch.tape.has_tested
        if is_skipped and torch.is_grad_enabled():
            was_seen = batch.was_used or bool(other_values(out.batch))
            self._epoch.has_skipped |= was_seen
            was_judged = batch.has_graph or batch.tape.has_tested or step.is_begun
            was_judged |= was_seen and self._epoch.has_stepped
        if was_judged:
            raise PrivacyError(_SKIPS)
        if is_skipped:
            step.micro_batches.popleft()
        self._step = step
