"""Groups the iterations of a user's loop into DP-SGD steps.

Every step takes the same number of iterations, whatever was drawn, so nothing that the loop counts
or schedules depends on the data. `optimizer.step()` adds one micro-batch's clipped gradients to
the step's sum. After the last one, the sum is noised and the weights move.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from truetune.compat.opacus.intercept.clipper import LoopClipper
from truetune.compat.opacus.intercept.loss_graph import KnownSizes
from truetune.compat.opacus.intercept.replayer import LoopBatch, Replayer
from truetune.compat.opacus.intercept.tape import other_values, with_tensors
from truetune.compat.opacus.intercept.traced_batch import TracedBatch
from truetune.distributed.lockstep import Lockstep
from truetune.distributed.mesh import Mesh, add_into_shards, add_over_replicas
from truetune.errors import PrivacyError
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import Clipped
from truetune.models.fsdp import fsdp_units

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


class StepSums:
    """Sums a step's clipped gradients over its micro-batches and over the ranks.

    Each rank adds the examples that it holds. A sharded model's sums are sharded too.
    """

    def __init__(
        self, model: nn.Module, mesh: Mesh, weights: Callable[[], dict[str, nn.Parameter]]
    ) -> None:
        self._mesh, self._weights, self._units = mesh, weights, fsdp_units(model)
        self._totals: dict[str, Tensor] = {}
        self._lockstep: Lockstep | None = None

    def names(self) -> set[str]:
        return set(self._weights())

    def clear(self) -> None:
        self._totals = {}

    def add(self, clipped: Clipped) -> None:
        if self._lockstep is None:
            clipped.move_all_to(self._all_totals())
        else:
            self._lockstep.before_reduce()
            add_into_shards(self._all_totals(), self._mesh, clipped.move_to)

    def take(self) -> dict[str, Tensor]:
        """A collective. Every trained weight has a sum, so that the noise reaches it."""
        totals = self._all_totals()
        self.clear()
        add_over_replicas(totals, self._mesh)
        return totals

    @contextmanager
    def in_lockstep(self, dummy_pass: Callable[[], None]) -> Iterator[None]:
        """Sharded ranks gather weights together, though each may need other passes."""
        if self._mesh.shards is None:
            yield
            return
        self._lockstep = Lockstep(self._mesh.ranks, dummy_pass)
        yield
        self._lockstep.wait_for_the_others(
            lambda: add_into_shards(self._all_totals(), self._mesh, lambda *_: None)
        )

    def before_pass(self) -> None:
        if self._lockstep is not None:
            self._lockstep.before_pass()

    def reshard(self) -> None:
        """FSDP2 keeps the root's weights gathered after a forward pass with no backward."""
        for unit in self._units:
            unit.reshard()

    def _all_totals(self) -> dict[str, Tensor]:
        weights = self._weights()
        self._totals = {
            name: self._totals[name] if name in self._totals else torch.zeros_like(weight)
            for name, weight in weights.items()
        }
        return self._totals


@dataclass
class PendingStep:
    micro_batches: deque[list[Any]]  # These are the records that are still to come.
    iterations: int
    clipping: Clipping
    is_noised: bool
    is_begun: bool = False


@dataclass
class _Epoch:
    has_stepped: bool = False
    has_skipped: bool = False


# These have an open batch whose iterator is gone, so nothing else would end a trace on it.
_ORPHANED: "WeakSet[StepDriver]" = WeakSet()


class StepDriver:
    def __init__(
        self,
        clipper: LoopClipper,
        sums: StepSums,
        finish: Callable[[dict[str, Tensor], Clipping], None],
    ) -> None:
        """`finish` is given each step's clipped sum over all ranks, and how it was clipped."""
        self._clipper, self._sums, self._finish = clipper, sums, finish
        self.active: TracedBatch | None = None  # The model's hooks report to this batch.
        self._open_batch: LoopBatch | None = None
        self._step: PendingStep | None = None
        self._epoch = _Epoch()
        self._broke_off = False  # The last epoch was ended by a test of a batch's values.
        self._known: KnownSizes = {}

    def batches(self, steps: Iterator[PendingStep], iterations: int, count: int) -> Iterator[Any]:
        """Yields exactly `count` batches, and continues a step that an earlier iterator began."""
        self._take_back_unused(is_skipped=False)
        broke_off, self._broke_off = self._broke_off, False
        if broke_off:
            raise PrivacyError(_SKIPS)
        if self._step and not (self._step.is_begun and self._step.iterations == iterations):
            self._step = None
        self._epoch = _Epoch()
        for _ in range(count):
            for driver in list(_ORPHANED):
                if driver.active is not None and driver.active.is_active:
                    driver.abandon()
            if not (self._step and self._step.micro_batches):
                self._step = next(steps)
                self._sums.clear()
            self._sums.reshard()
            loop_batch = self._clipper.micro_batch(
                self._step.micro_batches[0], self._step.is_noised
            )
            self._open_batch, self.active = loop_batch, loop_batch.traced
            try:
                yield with_tensors(loop_batch.batch, loop_batch.traced.inputs)
            except GeneratorExit:
                self._on_exit(loop_batch)
                raise
            self._take_back_unused(is_skipped=True)

    def on_optimizer_step(self) -> bool:
        """Returns True if the weights moved."""
        loop_batch, step = self._open_batch, self._step
        if loop_batch is None or step is None:
            raise PrivacyError(_NOT_OUR_BATCH)
        self._pop_batch()
        self._step = None  # After an error the step is dropped whole.
        loop_batch.traced.close()
        self._require_trained_on(loop_batch.traced)
        is_last = len(step.micro_batches) == 1
        self._clip(loop_batch, step)
        if not is_last:
            loop_batch.traced.state.restore()  # Every example of a step meets the same model.
            loop_batch.traced.keep_installed_hooks()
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
        loop_batch, self._step = self._pop_batch(), None
        if loop_batch is not None:
            try:
                loop_batch.traced.close()
            except PrivacyError:
                loop_batch.traced.state.restore()

    def _pop_batch(self) -> LoopBatch | None:
        loop_batch, self._open_batch, self.active = self._open_batch, None, None
        _ORPHANED.discard(self)
        return loop_batch

    def _clip(self, loop_batch: LoopBatch, step: PendingStep) -> None:
        def set_active(batch: TracedBatch | None) -> None:
            self.active = batch

        sums = self._sums
        sums.reshard()
        replayer = Replayer(loop_batch, self._known, step.is_noised, sums.before_pass, set_active)
        with closing(replayer), sums.in_lockstep(replayer.dummy_pass):
            self._clipper.clip(replayer, step.clipping, sums.names(), sums.add)
        sums.reshard()

    def _require_trained_on(self, batch: TracedBatch) -> None:
        if self._epoch.has_skipped or (batch.has_graph and not batch.mode.backward_calls):
            raise PrivacyError(_SKIPS)
        # One example may leave torch and come back, since its loss is never replayed.
        may_have_left = batch.examples == 1 and (batch.tape.has_read or not batch.inputs)
        if not batch.mode.backward_calls or not (batch.mode.used_the_batch or may_have_left):
            raise PrivacyError(_NOT_OUR_BATCH)

    def _on_exit(self, loop_batch: LoopBatch) -> None:
        if self._open_batch is not loop_batch:
            return
        if loop_batch.traced.is_active:  # The loop was left by `break` or an error.
            self._broke_off = loop_batch.traced.has_graph and loop_batch.traced.tape.has_tested
            self.abandon()
        else:  # After `next(iter(loader))`, a step may still follow.
            _ORPHANED.add(self)
            loop_batch.traced.suspend()

    def _take_back_unused(self, is_skipped: bool) -> None:
        """Ends a batch that got no step. That is harmless only if no record can have caused it."""
        loop_batch, step = self._pop_batch(), self._step
        if loop_batch is None or step is None:
            return
        batch, self._step = loop_batch.traced, None
        batch.close()
        if is_skipped and batch.mode.backward_calls:
            raise PrivacyError(_ACCUMULATES)
        depends_on_data = batch.has_graph and batch.tape.has_tested
        if is_skipped and torch.is_grad_enabled():
            was_seen = batch.was_used or bool(other_values(loop_batch.batch))
            self._epoch.has_skipped |= was_seen
            depends_on_data = batch.has_graph or batch.tape.has_tested or step.is_begun
            depends_on_data |= was_seen and self._epoch.has_stepped
        if depends_on_data:
            raise PrivacyError(_SKIPS)
        if is_skipped:
            step.micro_batches.popleft()
        self._step = step
