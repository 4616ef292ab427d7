"""Clips a whole batch in one pass, replayed or traced, or else falls back to the reference."""

from collections import defaultdict
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, FixedShape, LossesOf, pick, size_of
from truetune.backend.parameters import CollectiveDesyncError, grads_of, is_sharded
from truetune.backend.rng import RandomState
from truetune.gradients.clipping.clippers import ClippedSum, Clipper, FlatClipper, clipper_for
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
from truetune.gradients.replay.cache import Recording, RecordingCache, ReplayedPass
from truetune.gradients.schedule import VerificationSchedule, fingerprint
from truetune.gradients.state.guard import nearly_equal
from truetune.gradients.tracing.batch_pass import BatchPass
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.traced_pass import TracedPass
from truetune.gradients.verification.dry_run import DryRun, fallback_reason_of
from truetune.gradients.verification.trials import Trial, TrialResult, compare_with_reference

_CANCELLATION = FallbackReason(
    "an example's gradient nearly cancels, so its norm is inexact", recurs=False
)
_COMES_IN_PARTS = FallbackReason(
    "a gradient comes in parts, and the first was not kept, to save memory"
)
_IS_REAL = "the row is not a dummy"


class TracedEngine(GradientEngine):
    """Uses a trace only if its taints keep the examples apart and it has matched the reference.

    It uses a trace's recording only while the guard holds, and once it has matched another trace.
    """

    method = "auto"

    def __init__(self, kernels: Kernels, memory_limit: float | None = None) -> None:
        """Gradients beyond `memory_limit` bytes are not kept, and take a second pass."""
        self._kernels, self._memory_limit = kernels, memory_limit
        self._reference = ReferenceEngine()
        self._schedules: dict[Hashable, VerificationSchedule] = defaultdict(VerificationSchedule)
        self._lasting_reasons: dict[Hashable, FallbackReason] = {}
        self._set_ups: dict[Hashable, Hashable] = {}  # by the batch's form, while the guard holds
        self._is_unchanged = False
        self.recordings = RecordingCache()

    def _check(self, model: nn.Module, losses_of: LossesOf) -> None:
        """The guard lists all that the checks and the fingerprint read, in less time."""
        self._is_unchanged = self.recordings.still_holds(model, losses_of)
        if not self._is_unchanged:
            self._set_ups.clear()
            super()._check(model, losses_of)

    def _add_clipped(self, request: ClipRequest) -> ClipResult:
        model, losses_of, batch, _, shape, _ = request
        form = shape and shape.rows, *((n, t.dtype, t.shape[1:]) for n, t in batch.items())
        if (set_up := self._set_ups.get(form)) is None:
            set_up = fingerprint(model, losses_of, batch, shape)
            self._set_ups |= {form: set_up} if self._is_unchanged else {}
        outcome = self._lasting_reasons.get(set_up) or self._in_one_pass(request, set_up)
        if isinstance(outcome, ClipResult):
            return outcome
        state = ModelState(model, watch_attributes=True)
        with state.restored_on_error():
            dry_run = DryRun(model, losses_of, self._kernels)
            if state.kept_data():  # An earlier batch left it, and any example might read it.
                dry_run.refuse_stale_data(batch)
            elif outcome.recurs and set_up not in self._lasting_reasons:
                dry_run.refuse_stale_data(pick(_for_trials(batch, shape), [0, -1]))
            state.restore(kept_data_too=True)
            result = self._reference.clip_each(request, probes_outside_state=False)
        if outcome.recurs:
            self._lasting_reasons[set_up] = outcome
        return replace(result, reason=str(outcome))

    def _in_one_pass(self, request: ClipRequest, set_up: Hashable) -> ClipResult | FallbackReason:
        """Nothing has been added anywhere, and the model is as it was, if this returns a reason."""
        model, count, shape = request.model, size_of(request.batch), request.shape
        is_filled = shape and (shape.is_binding or not self.recordings.is_hopeless)
        rows = max(shape.rows if shape and is_filled else count, self._fewest_rows(model))
        filled = _with_dummy_rows(request, rows) if shape or rows > count else request
        schedule = self._schedules[set_up]
        must_verify = schedule.must_verify(rows)
        with fixed_shapes() if shape and shape.is_binding else nullcontext():
            outcome = self._replay_or_trace(filled, request.losses_of, must_verify)
        if isinstance(outcome, FallbackReason):
            return outcome
        if must_verify:
            schedule.note_verified(rows)
        return replace(outcome, losses=outcome.losses[:count], norms=outcome.norms[:count])

    def _replay_or_trace(
        self, request: ClipRequest, guarded: LossesOf, must_verify: bool
    ) -> ClipResult | FallbackReason:
        """`guarded` is the caller's own loss function, which knows of no dummy rows."""
        recording = self.recordings.find(request.batch)
        if recording and must_verify:
            recording = self._if_verified(request, recording)
        if recording and recording.is_checked and (replayed := self._replay(request, recording)):
            recording.replays += 1
            return self._add(request, *replayed)
        state = ModelState(request.model, watch_attributes=True)
        with state.restored_on_error():
            outcome = self._trace(request, guarded, state, recording, must_verify and not recording)
        if isinstance(outcome, FallbackReason):
            state.restore(kept_data_too=True)
        return outcome

    def _trace(
        self,
        request: ClipRequest,
        guarded: LossesOf,
        state: ModelState,
        recording: Recording | None,
        verifies: bool,
    ) -> ClipResult | FallbackReason:
        """A new `recording` is tried on this batch, which is not the one that it was made on."""
        model, losses_of, batch, clipping, *_ = request
        tried = self._tried(request, recording) if recording and not recording.is_checked else None
        try:
            if verifies and (reason := self._verify(request, state)):
                return reason
            traced = TracedPass(model, size_of(batch), state, self._kernels)
            clipper = clipper_for(traced, clipping, self._memory_limit)
            with self.recordings.recording(traced, guarded, batch) as inputs:
                traced.run(losses_of, inputs, clipper)
            if traced.reason or clipper.norm_incomplete:
                return traced.reason or _COMES_IN_PARTS
            clipped = clipper.clipped()
        except Exception as error:
            return fallback_reason_of(error, size_of(batch) > 1)
        if recording and tried is not None:
            recording.is_checked = nearly_equal(tried, _summary(traced, clipped))
            if not recording.is_checked:
                self.recordings.drop("its recording gave other gradients than the trace")
        return self._add(request, traced, clipper, clipped)

    def _replay(
        self, request: ClipRequest, recording: Recording
    ) -> tuple[ReplayedPass, Clipper, ClippedSum] | None:
        """Returns None if the batch must be traced after all, with the same random draws."""
        model, losses_of, batch, clipping, *_ = request
        generators = RandomState(model) if recording.has_reads else None
        replayed = ReplayedPass(model, size_of(batch), recording)
        clipper = clipper_for(replayed, clipping, self._memory_limit)
        try:
            replayed.run(losses_of, batch, clipper)
            if not clipper.norm_incomplete:
                return replayed, clipper, clipper.clipped()
        except (CollectiveDesyncError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # If the fault is the model's, the trace meets it too.
            self.recordings.drop(f"its recording raised {type(error).__name__}: {error}")
        if generators:
            generators.restore()
        return None

    def _tried(self, request: ClipRequest, recording: Recording) -> Tensor | None:
        generators = RandomState(request.model)
        replayed = self._replay(request, recording)
        generators.restore()
        return replayed and _summary(replayed[0], replayed[2])

    def _add(
        self, request: ClipRequest, finished: BatchPass, clipper: Clipper, clipped: ClippedSum
    ) -> ClipResult | FallbackReason:
        _, losses_of, batch, _, shape, sink = request
        # A loose norm is still an upper bound, and its slack is no worse than coarse rounding.
        # At a fixed shape, falling back for it would change the rounding of the other examples.
        if not (clipped.norms_are_tight or (shape and shape.is_binding)):
            return _CANCELLATION
        sink = sink or GradSink(lambda clipped: clipped.move_all_to(grads_of(finished.parameters)))
        sink.take(clipped)
        if isinstance(clipper, FlatClipper) and clipper.dropped:
            with sink.second_pass():
                clipper.add_dropped(self._again(finished), losses_of, batch, clipped)
        is_replayed = isinstance(finished, ReplayedPass)
        problem = self.recordings.problem if self.recordings.is_hopeless else None
        return ClipResult(
            finished.losses, clipped.norms, "trace", None, finished.metrics, is_replayed, problem
        )

    def _again(self, first: BatchPass) -> BatchPass:
        model = first.model
        if isinstance(first, TracedPass):
            first.state.restore()
            return TracedPass(model, first.examples, first.state, self._kernels)
        assert isinstance(first, ReplayedPass)
        if is_sharded(model):  # Only FSDP2's own hooks add up what a second pass leaves in `.grad`.
            return TracedPass(model, first.examples, ModelState(model), self._kernels)
        return ReplayedPass(model, first.examples, first.recording)

    def _fewest_rows(self, model: nn.Module) -> int:
        """A lone example's gradient is written out whole, but beside a dummy it stays as factors.

        That is worth a row only if all of a sharded model is trained.
        """
        if is_sharded(model) and self._memory_limit is None:
            return 2 if all(weight.requires_grad for weight in model.parameters()) else 1
        return 1

    def _if_verified(self, request: ClipRequest, recording: Recording) -> Recording | None:
        """If the recording fails, the trace is verified alone, and decides what happens next."""
        state = ModelState(request.model, watch_attributes=True)
        with state.restored_on_error():
            try:
                reason = self._verify(request, state, recording)
            except Exception as error:
                reason = fallback_reason_of(error)
        if reason is None:
            return recording
        self.recordings.drop(f"its recording differs from the reference: {reason}")
        return None

    def _verify(
        self, request: ClipRequest, state: ModelState, recording: Recording | None = None
    ) -> FallbackReason | None:
        """With a `recording`, the trial that has the batch's own size is a replay."""
        batch = _for_trials(request.batch, request.shape)
        dry_run = DryRun(request.model, request.losses_of, self._kernels, self._memory_limit)

        def run(trial: Trial) -> TrialResult:
            replay = None
            if recording and len(trial.examples) == size_of(batch):
                replay = ReplayedPass(request.model, size_of(batch), recording)
            return dry_run.trial(trial, partial(pick, batch), replay)

        outcome = compare_with_reference(run, size_of(batch))
        if isinstance(outcome, FallbackReason):
            return outcome
        if not outcome.agrees:
            return FallbackReason(
                f"an example gets another result in a batch than alone: {outcome}"
            )
        if state.kept_data():  # It may be read only by a batch of the same size.
            dry_run.refuse_stale_data(pick(batch, [0, -1]))
        return None


def _summary(finished: BatchPass, clipped: ClippedSum) -> Tensor:
    return torch.cat([finished.losses.to(clipped.norms), clipped.norms])


def _for_trials(batch: Batch, shape: FixedShape | None) -> Batch:
    """At a fixed shape, no example may decide how the others are computed, so trials see none."""
    return shape.dummy_like(batch) if shape and shape.dummy_like else batch


def _with_dummy_rows(request: ClipRequest, rows: int) -> ClipRequest:
    """Fills the batch with copies of its first row, whose losses count as zero."""
    losses_of, count = request.losses_of, size_of(request.batch)

    def weighted(model: nn.Module, filled: Batch) -> Tensor:
        inputs = {name: each for name, each in filled.items() if name != _IS_REAL}
        return losses_of(model, inputs) * filled[_IS_REAL]

    # An index from a list would have to be sent to the device, and waited for.
    places = torch.arange(rows, device=next(iter(request.batch.values())).device)
    is_real, filled = places < count, dict(request.batch)
    if count < rows:
        places *= is_real
        filled = {name: each[places.to(each.device)] for name, each in filled.items()}
    return request._replace(losses_of=weighted, batch=filled | {_IS_REAL: is_real})
