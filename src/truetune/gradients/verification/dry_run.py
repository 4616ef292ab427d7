"""Takes passes that have no randomness, and leave the model and torch's generators alone."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.batch import Batch, LossesOf, LossShapeError, pick, size_of
from truetune.backend.parameters import CollectiveDesyncError, is_sharded, unsharded_params
from truetune.errors import PrivacyError
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.kernels import Kernels
from truetune.gradients.reference import run_reference
from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.tracing.batch_pass import BatchPass, OnGradient
from truetune.gradients.tracing.model_state import ModelState, SuspectedStateLeak
from truetune.gradients.tracing.traced_pass import TracedPass
from truetune.gradients.verification.sketches import GradSketch, Sketcher
from truetune.gradients.verification.trial_modes import WithoutRandomness
from truetune.gradients.verification.trials import Trial, TrialResult

Collate = Callable[[Sequence[int]], Batch]


def fallback_reason_of(error: Exception, recurs: bool = True) -> FallbackReason:
    """Explains an error in a traced pass, or raises it again if falling back would hide it.

    If the fault is the model's, the reference meets it too.
    """
    if isinstance(error, SuspectedStateLeak):  # Only the reference can settle it.
        return error.reason
    if isinstance(error, PrivacyError | LossShapeError | CollectiveDesyncError):
        raise error
    if isinstance(
        error, torch.OutOfMemoryError
    ):  # The reference would hide that a pass is too large.
        raise error
    return FallbackReason(f"the batch raised {type(error).__name__}: {error}", recurs=recurs)


@dataclass(frozen=True)
class DryRun:
    """Runs one set-up under the trace or by the reference, and keeps only sketches of gradients."""

    model: nn.Module
    losses_of: LossesOf
    kernels: Kernels
    memory_limit: float | None = None

    def trial(self, trial: Trial, collate: Collate, replay: BatchPass | None = None) -> TrialResult:
        """`replay` is taken in place of a traced one."""
        batch = collate(trial.examples)
        if not trial.watched:
            sketch, losses = self.reference(
                batch if trial.row is None else pick(batch, [trial.row])
            )
            return TrialResult([sketch], [losses.cpu()])
        sketcher = Sketcher(trial.watched, unsharded_params(self.model))
        on_gradient = sketcher if self._is_short else None
        if replay is None:
            traced = self._trace(batch, ModelState(self.model), on_gradient)
        else:
            with self._forked_generators(), WithoutRandomness():
                traced = replay.run(self.losses_of, batch, on_gradient)
        return TrialResult(() if traced.reason else sketcher.sketches(traced), reason=traced.reason)

    def reference(self, batch: Batch) -> tuple[GradSketch, Tensor]:
        """Returns the gradient of the batch's summed loss, and each example's loss."""
        sketcher, snapshot = Sketcher([0], unsharded_params(self.model)), Snapshot(self.model)
        on_gradient = sketcher.take_dense if self._is_short else None
        try:
            with self._forked_generators(), WithoutRandomness() as mode, snapshot.watching():
                current, losses, _ = run_reference(self.model, self.losses_of, batch, on_gradient)
        finally:
            snapshot.restore()
        return sketcher.reference_sketch(current, mode.used_half_precision), losses

    def refuse_stale_data(self, batch: Batch) -> None:
        """Run the examples in a row under the trace, which finds a kept tensor wherever it lies.

        The reference guards only what the model itself holds.
        """
        if torch_private.is_simulating():
            return
        for row in range(size_of(batch)):
            state = ModelState(self.model)
            try:
                self._trace(pick(batch, [row]), state, lambda name, forms: ())
            except SuspectedStateLeak:  # The reference settles that.
                continue
            except (PrivacyError, CollectiveDesyncError):
                raise
            except Exception as error:  # If the fault is the model's, the reference meets it too.
                # A hidden state from a batch of another size often fails before the loss.
                if state.met_stale_data and state.kept_data():
                    raise state.refuse_memory() from error

    def _trace(self, batch: Batch, state: ModelState, on_gradient: OnGradient | None) -> BatchPass:
        try:
            with self._forked_generators(), WithoutRandomness():
                traced = TracedPass(self.model, size_of(batch), state, self.kernels)
                return traced.run(self.losses_of, batch, on_gradient)
        finally:
            state.restore()

    @property
    def _is_short(self) -> bool:
        """Tells whether memory is so short that each gradient must be sketched as it arrives."""
        return is_sharded(self.model) or self.memory_limit is not None

    def _forked_generators(self) -> AbstractContextManager[None]:
        weights = unsharded_params(self.model).values()
        return torch.random.fork_rng({weight.device for weight in weights if weight.is_cuda})
