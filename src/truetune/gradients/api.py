"""The clipped sum of per-example gradients: by the trace, or else by the reference."""

import functools
from collections.abc import Callable, Container, Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Literal, get_args
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.batch import Batch, LossesOf, LossShapeError, pick, size_of
from truetune.backend.parameters import CollectiveDesyncError, is_sharded
from truetune.errors import PrivacyError
from truetune.gradients.clipping.clipped_sum import ClippedSum
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.clipping.flat import FlatClipper
from truetune.gradients.clipping.per_layer import PerLayerClipper
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.fast_paths import GradientMethod
from truetune.gradients.fixed_shapes import FixedShape, fixed_shapes
from truetune.gradients.hub_kernels import disable_hub_kernels
from truetune.gradients.preconditions import check_batch, check_model
from truetune.gradients.reference import ClippedGradient
from truetune.gradients.reference_loop import clip_each
from truetune.gradients.tracing.model_state import ModelState, SuspectedStateLeak
from truetune.gradients.tracing.traced_pass import TracedPass, run_pass, trainable
from truetune.gradients.verification.compare import against_the_loop, dry_run, is_due
from truetune.gradients.verification.fingerprint import fingerprint


@dataclass(frozen=True)
class GradSink:
    """Where clipped gradients go."""

    clipping: Clipping
    take: Callable[[ClippedSum | ClippedGradient], None]
    second_pass: Callable[[], AbstractContextManager[None]] = nullcontext  # is entered around one


CANCELLATION = FallbackReason(
    "an example's gradient nearly cancels, so its norm is inexact", recurs=False
)
_COMES_IN_PARTS = FallbackReason(
    "a gradient comes in parts, and the first was not kept, to save memory"
)
CHANGES_AFTER_A_READ = FallbackReason("the model changes after values reached Python", recurs=False)
REFERENCE_ASKED_FOR = FallbackReason("gradient_method is 'reference'")
_IS_REAL = "the row is not a filler"


@dataclass(frozen=True)
class ClipResult:
    """What `backward_clipped` saw. None of it is covered by a privacy guarantee."""

    losses: Tensor
    norms: Tensor  # before clipping; not finite for an example that was counted as zero
    method: Literal["trace", "loop"]
    reason: str | None = None  # why the loop was used
    metrics: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class _Experience:
    """What earlier calls found out about one model in one set-up."""

    largest_verified: int = 0
    batches: int = 0
    is_due: bool = False
    lasting_cause: FallbackReason | None = None

    def must_verify(self, size: int) -> bool:
        """Counts a batch. A simulated one has no values to compare."""
        self.batches += 1
        is_due_now = is_due(self.batches)
        self.is_due |= is_due_now
        is_wanted = is_due_now or size > self.largest_verified or (self.is_due and size > 1)
        return is_wanted and not torch_private.is_simulating()

    def note_verified(self, size: int) -> None:
        self.is_due &= size == 1  # One example shows nothing of how examples meet.
        self.largest_verified = max(size, self.largest_verified)


_EXPERIENCE: WeakKeyDictionary[nn.Module, dict[Hashable, _Experience]] = WeakKeyDictionary()


def backward_clipped(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    max_norm: float = 1.0,
    *,
    gradient_method: GradientMethod = "auto",
) -> ClipResult:
    """Add each example's gradient, clipped to `max_norm`, to the `.grad` of every trainable weight.

    An example's gradient is what `losses_of(model, batch)` gives on its row of `batch` alone. One
    that is not finite counts as zero. `losses_of` returns one loss an example, or those and a dict
    of per-example metrics; it may be called several times, on any of the rows. With
    `gradient_method="reference"`, each example takes a plain pass of its own and nothing is traced.

    Raises PrivacyError if the model writes data into itself. After any error, `.grad`, the
    parameters and the buffers are as they were.
    """
    if not max_norm > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm}.")
    return add_clipped(model, losses_of, batch, Clipping(max_norm), method=gradient_method)


def check_method(method: str) -> None:
    if method not in get_args(GradientMethod):
        raise ValueError(f"gradient_method must be 'auto' or 'reference', not {method!r}.")


def add_clipped(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    clipping: Clipping,
    shape: FixedShape | None = None,
    method: GradientMethod = "auto",
) -> ClipResult:
    """`backward_clipped`, in any style.

    With a `shape`, an example's rounding does not depend on the others, or on their number.
    """
    check_method(method)
    check_model(model)
    disable_hub_kernels(model)
    check_batch(batch)
    if is_sharded(model):
        raise PrivacyError("backward_clipped takes a model that is not sharded.")
    with torch.inference_mode(False):
        if size_of(batch) == 0:
            nothing = next(iter(gradient_totals(model).values())).new_zeros(0)
            return ClipResult(nothing, nothing.clone(), "trace" if method == "auto" else "loop")
        taker = GradSink(clipping, lambda clipped: clipped.move_all_to(gradient_totals(model)))
        by_loop = functools.partial(clip_by_loop, model, losses_of, batch, clipping)
        return _trace_or_fall_back(by_loop, model, losses_of, batch, taker, shape, method)


def clip_sharded(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    taker: GradSink,
    shape: FixedShape | None = None,
    method: GradientMethod = "auto",
) -> ClipResult:
    """For a sharded model: `taker` is given the examples' gradients, all at once or one by one.

    What was taken cannot be taken back, so any error must end the job.
    """
    check_model(model)
    by_loop = functools.partial(_per_example_loop, model, losses_of, batch, taker)
    return _trace_or_fall_back(by_loop, model, losses_of, batch, taker, shape, method)


def _trace_or_fall_back(
    by_loop: Callable[[str, bool], ClipResult],
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    taker: GradSink,
    shape: FixedShape | None,
    method: GradientMethod,
) -> ClipResult:
    # What is learnt at one fixed shape stays there, since the data decides which shapes occur.
    sizes = shape and (shape.rows, *(each.shape[1:] for each in batch.values()))
    known = _EXPERIENCE.setdefault(model, {})
    setup = fingerprint(model, losses_of, batch), sizes, method
    experience = known.setdefault(setup, _Experience())
    if method == "reference":
        # The probe for outside state needs two examples, however many the batch holds.
        verifies = experience.must_verify(min(size_of(batch), 2))
        result = by_loop(str(REFERENCE_ASKED_FOR), verifies)
        if verifies:
            experience.note_verified(min(size_of(batch), 2))
        return result
    state = ModelState(model, watch_attributes=True)
    by_trace = _by_trace if shape is None else functools.partial(_by_filled_trace, shape=shape)
    try:
        outcome = experience.lasting_cause or by_trace(
            model, losses_of, batch, taker, experience, state
        )
        if isinstance(outcome, ClipResult):
            return outcome
        state.restore(kept_data_too=True)
        if state.kept_data():  # An earlier batch left it, and any example might read it.
            _refuse_stale_data(model, losses_of, batch)
        elif outcome.recurs and experience.lasting_cause is None:
            trial = shape.made_up(batch) if shape and shape.made_up else batch
            _refuse_stale_data(model, losses_of, pick(trial, [0, -1]))
        state.restore(kept_data_too=True)
        result = by_loop(str(outcome), False)
    except CollectiveDesyncError:
        raise
    except BaseException:
        state.restore(kept_data_too=True)
        raise
    experience.lasting_cause = outcome if outcome.recurs else None
    return result


def _refuse_stale_data(model: nn.Module, losses_of: LossesOf, batch: Batch) -> None:
    """Run the examples in a row under the trace, whose marks find a kept tensor wherever it lies.

    The reference guards only what the model itself holds. No gradient of these passes is used.
    """
    if torch_private.is_simulating():
        return
    for row in range(size_of(batch)):
        with dry_run(model) as state:
            try:
                run_pass(model, losses_of, pick(batch, [row]), state, lambda name, terms: ())
            except SuspectedStateLeak:  # The reference settles that.
                continue
            except (PrivacyError, CollectiveDesyncError):
                raise
            except Exception as error:  # If the fault is the model's, the reference meets it too.
                # A hidden state from a batch of another size often fails before the loss.
                if state.met_stale_data and state.kept_data():
                    raise state.refuse_memory() from error


def gradient_totals(model: nn.Module, only: Container[str] | None = None) -> dict[str, Tensor]:
    """Every trainable weight's `.grad`: zeros where there was none, so that noise finds them."""
    totals = {}
    for name, parameter in trainable(model).items():
        if only is not None and name not in only:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        elif parameter.grad.is_sparse:
            parameter.grad = parameter.grad.to_dense()
        totals[name] = parameter.grad
    return totals


def _by_filled_trace(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    taker: GradSink,
    experience: _Experience,
    state: ModelState,
    shape: FixedShape,
) -> ClipResult | FallbackReason:
    """Weightless copies of the first row fill the batch. The loop has no need of them."""

    def weighted(model: nn.Module, rows: Batch) -> Tensor:
        inputs = {name: each for name, each in rows.items() if name != _IS_REAL}
        return losses_of(model, inputs) * rows[_IS_REAL]

    count = size_of(batch)
    filled = pick(batch, [*range(count), *[0] * (shape.rows - count)])
    filled[_IS_REAL] = torch.arange(shape.rows, device=next(iter(filled.values())).device) < count
    with fixed_shapes():
        outcome = _by_trace(model, weighted, filled, taker, experience, state, shape)
    if isinstance(outcome, FallbackReason):
        return outcome
    return replace(outcome, losses=outcome.losses[:count], norms=outcome.norms[:count])


def _by_trace(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    taker: GradSink,
    experience: _Experience,
    state: ModelState,
    shape: FixedShape | None = None,
) -> ClipResult | FallbackReason:
    try:
        if experience.must_verify(size_of(batch)):
            trial = shape.made_up(batch) if shape and shape.made_up else batch
            if cause := _disagreement(model, losses_of, trial):
                return cause
            if state.kept_data():  # It may be read only by a batch of the same size.
                _refuse_stale_data(model, losses_of, pick(trial, [0, -1]))
            experience.note_verified(size_of(batch))
        clipper = _clipper(model, taker.clipping, limit_memory=True)
        traced = run_pass(model, losses_of, batch, state, keep=clipper)
        cause = traced.cause or (_COMES_IN_PARTS if clipper.norm_incomplete else None)
        clipped = None if cause else clipper.clipped(traced)
    except SuspectedStateLeak as doubt:  # only the loop can settle it
        return doubt.read or CHANGES_AFTER_A_READ
    except (PrivacyError, LossShapeError, CollectiveDesyncError):
        raise
    except Exception as error:  # if the fault is the model's, the loop raises it again
        state.restore()
        lasting = not isinstance(error, torch.OutOfMemoryError) and size_of(batch) > 1
        return FallbackReason(f"the batch raised {type(error).__name__}: {error}", recurs=lasting)
    # A loose norm is still an upper bound, and its slack is no worse than coarse rounding itself.
    # Taking the loop for it would change the rounding of the other examples.
    if clipped is None or not (clipped.norms_are_tight or shape):
        state.restore()
        return cause or CANCELLATION
    taker.take(clipped)
    if isinstance(clipper, FlatClipper) and clipper.dropped:
        with taker.second_pass():
            clipper.add_dropped(losses_of, batch, clipped.norms, state)
    return ClipResult(traced.losses, clipped.norms, "trace", metrics=traced.metrics)


def clip_pass(finished: TracedPass, clipping: Clipping) -> ClippedSum:
    """Clip the gradients of a finished traced pass, which gives them up."""
    return _clipper(finished.model, clipping, limit_memory=False).clipped(finished)


def _clipper(
    model: nn.Module, clipping: Clipping, limit_memory: bool
) -> FlatClipper | PerLayerClipper:
    return (PerLayerClipper if clipping.style == "by_layer" else FlatClipper)(
        model, clipping, limit_memory
    )


def _disagreement(model: nn.Module, losses_of: LossesOf, batch: Batch) -> FallbackReason | None:
    outcome = against_the_loop(model, losses_of, batch)
    if isinstance(outcome, FallbackReason):
        return outcome
    if outcome.agrees:
        return None
    return FallbackReason(f"an example gets another result in a batch than alone: {outcome}")


def clip_by_loop(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    clipping: Clipping,
    reason: str,
    probes_outside_state: bool = False,
) -> ClipResult:
    """The reference, one pass an example. Nothing reaches `.grad` until all have succeeded."""
    sums = {name: torch.zeros_like(weight) for name, weight in trainable(model).items()}
    taker = GradSink(clipping, lambda clipped: clipped.move_all_to(sums))
    result = _per_example_loop(model, losses_of, batch, taker, reason, probes_outside_state)
    for name, total in gradient_totals(model).items():
        total += sums.pop(name)
    return result


def _per_example_loop(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    taker: GradSink,
    reason: str,
    probes_outside_state: bool,
) -> ClipResult:
    looped = clip_each(model, losses_of, batch, taker.clipping, taker.take, probes_outside_state)
    return ClipResult(looped.losses, looped.norms, "loop", reason, looped.metrics)
