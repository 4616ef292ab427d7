"""Clips a whole batch in one traced pass, or else falls back to the reference."""

from collections import defaultdict
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, FixedShape, LossesOf, pick, size_of
from truetune.backend.parameters import CollectiveDesyncError, gradient_totals, is_sharded
from truetune.gradients.clipping.clippers import FlatClipper, clipper_for
from truetune.gradients.engine import (
    ClipRequest,
    ClipResult,
    GradientEngine,
    GradSink,
    ReferenceEngine,
)
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.fixed_shapes import fixed_shapes
from truetune.gradients.kernels import Kernels
from truetune.gradients.schedule import VerificationSchedule, fingerprint
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.traced_pass import TracedPass
from truetune.gradients.verification.dry_run import DryRun, fallback_reason_of
from truetune.gradients.verification.trials import compare_with_reference

_CANCELLATION = FallbackReason(
    "an example's gradient nearly cancels, so its norm is inexact", recurs=False
)
_COMES_IN_PARTS = FallbackReason(
    "a gradient comes in parts, and the first was not kept, to save memory"
)
_IS_REAL = "the row is not a dummy"


class TracedEngine(GradientEngine):
    """Uses a trace only if its taints keep the examples apart and it has matched the reference."""

    method = "auto"

    def __init__(self, kernels: Kernels, memory_limit: float | None = None) -> None:
        """Gradients beyond `memory_limit` bytes are not kept, and take a second pass."""
        self._kernels, self._memory_limit = kernels, memory_limit
        self._reference = ReferenceEngine()
        self._schedules: dict[Hashable, VerificationSchedule] = defaultdict(VerificationSchedule)
        self._lasting_reasons: dict[Hashable, FallbackReason] = {}

    def _add_clipped(self, request: ClipRequest) -> ClipResult:
        model, losses_of, batch, _, shape, _ = request
        set_up = fingerprint(model, losses_of, batch, shape)
        state = ModelState(model, watch_attributes=True)
        try:
            outcome = self._lasting_reasons.get(set_up) or self._trace(
                request, state, self._schedules[set_up]
            )
            if isinstance(outcome, ClipResult):
                return outcome
            state.restore(kept_data_too=True)
            dry_run = DryRun(model, losses_of, self._kernels)
            if state.kept_data():  # An earlier batch left it, and any example might read it.
                dry_run.refuse_stale_data(batch)
            elif outcome.recurs and set_up not in self._lasting_reasons:
                dry_run.refuse_stale_data(pick(_for_trials(batch, shape), [0, -1]))
            state.restore(kept_data_too=True)
            result = self._reference.clip_each(request, probes_outside_state=False)
        except CollectiveDesyncError:
            raise
        except BaseException:
            state.restore(kept_data_too=True)
            raise
        if outcome.recurs:
            self._lasting_reasons[set_up] = outcome
        return replace(result, reason=str(outcome))

    def _trace(
        self, request: ClipRequest, state: ModelState, schedule: VerificationSchedule
    ) -> ClipResult | FallbackReason:
        """Nothing has been added anywhere if this returns a reason."""
        model, losses_of, batch, clipping, shape, sink = request
        count = size_of(batch)
        rows = max(shape.rows if shape else count, self._fewest_rows(model))
        if shape or rows > count:
            losses_of, batch = _with_dummy_rows(losses_of, batch, rows)
        with fixed_shapes() if shape else nullcontext():
            try:
                if schedule.must_verify(rows):
                    if reason := self._verify(state, losses_of, _for_trials(batch, shape)):
                        return reason
                    schedule.note_verified(rows)
                traced = TracedPass(model, rows, state, self._kernels)
                clipper = clipper_for(traced, clipping, self._memory_limit)
                traced.run(losses_of, batch, clipper)
                reason = traced.reason or (_COMES_IN_PARTS if clipper.norm_incomplete else None)
                clipped = None if reason else clipper.clipped()
            except Exception as error:
                return fallback_reason_of(
                    error, rows > 1 and not isinstance(error, torch.OutOfMemoryError)
                )
            # A loose norm is still an upper bound, and its slack is no worse than coarse rounding.
            # At a fixed shape, falling back for it would change the rounding of the other examples.
            if clipped is None or not (clipped.norms_are_tight or shape):
                return reason or _CANCELLATION
            sink = sink or GradSink(lambda clipped: clipped.move_all_to(gradient_totals(model)))
            sink.take(clipped)
            if isinstance(clipper, FlatClipper) and clipper.dropped:
                with sink.second_pass():
                    clipper.add_dropped(losses_of, batch, clipped)
        return ClipResult(
            traced.losses[:count], clipped.norms[:count], "trace", None, traced.metrics
        )

    def _fewest_rows(self, model: nn.Module) -> int:
        """A lone example's gradient is written out whole, but beside a dummy it stays as factors.

        That is worth a row only if all of a sharded model is trained.
        """
        if is_sharded(model) and self._memory_limit is None:
            return 2 if all(weight.requires_grad for weight in model.parameters()) else 1
        return 1

    def _verify(
        self, state: ModelState, losses_of: LossesOf, batch: Batch
    ) -> FallbackReason | None:
        dry_run = DryRun(state.model, losses_of, self._kernels, self._memory_limit)
        outcome = compare_with_reference(
            partial(dry_run.trial, collate=partial(pick, batch)), size_of(batch)
        )
        if isinstance(outcome, FallbackReason):
            return outcome
        if not outcome.agrees:
            return FallbackReason(
                f"an example gets another result in a batch than alone: {outcome}"
            )
        if state.kept_data():  # It may be read only by a batch of the same size.
            dry_run.refuse_stale_data(pick(batch, [0, -1]))
        return None


def _for_trials(batch: Batch, shape: FixedShape | None) -> Batch:
    """At a fixed shape, no example may decide how the others are computed, so trials see none."""
    return shape.dummy_like(batch) if shape and shape.dummy_like else batch


def _with_dummy_rows(losses_of: LossesOf, batch: Batch, rows: int) -> tuple[LossesOf, Batch]:
    """Fills the batch with copies of its first row, whose losses count as zero."""

    def weighted(model: nn.Module, filled: Batch) -> Tensor:
        inputs = {name: each for name, each in filled.items() if name != _IS_REAL}
        return losses_of(model, inputs) * filled[_IS_REAL]

    count = size_of(batch)
    filled = pick(batch, [*range(count), *[0] * (rows - count)])
    filled[_IS_REAL] = torch.arange(rows, device=next(iter(filled.values())).device) < count
    return weighted, filled
