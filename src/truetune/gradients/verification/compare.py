"""Compare the gradients of two passes without holding either in full."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf, pick, size_of
from truetune.backend.parameters import is_sharded, unsharded_params
from truetune.backend.versions import torch_is_tested
from truetune.gradients.clipping.flat import has_memory_limit
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.reference import ReferencePass, run_reference
from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.traced_pass import TracedPass, run_pass
from truetune.gradients.verification.no_randomness import WithoutRandomness
from truetune.gradients.verification.sketches import GradSketch, Sketcher

# A parameter's error is relative to its gradient, or to this share of the whole if that is more.
_SMALLEST_SHARE = 0.01
_COMPARED_AGAIN_AT = {8**power for power in range(1, 10)}
# On an untested torch a rule may be wrong, so each of the first 8 is compared, then every 8th.
_UNTESTED_INTERVAL = 8


@dataclass(frozen=True)
class Tolerance:
    loss: float
    gradient: float


# Batching changes rounding. That barely moves a loss, but it can flip a ReLU, which moves one
# layer's gradient by a part in a hundred.
FULL_PRECISION = Tolerance(loss=1e-4, gradient=2e-2)
HALF_PRECISION = Tolerance(loss=5e-2, gradient=0.3)


@dataclass(frozen=True)
class Difference:
    """Relative errors."""

    loss: float
    norm: float
    parameters: dict[str, float]
    tolerance: Tolerance

    @property
    def worst_parameter(self) -> str:
        return max(self.parameters, key=self.parameters.__getitem__)

    @property
    def agrees(self) -> bool:
        gradient = max(self.norm, *self.parameters.values())
        return self.loss <= self.tolerance.loss and gradient <= self.tolerance.gradient

    def __str__(self) -> str:
        name = self.worst_parameter
        return (
            f"the gradient of {name} is off by {self.parameters[name]:.2g}, "
            f"the norm by {self.norm:.2g} and the loss by {self.loss:.2g}, relative"
        )


def samples_of(finished: TracedPass, positions: Sequence[int]) -> list[GradSketch]:
    return Sketcher(positions, finished.parameters).samples(finished)


def reference_sample(current: ReferencePass, half_precision: bool = False) -> GradSketch:
    """To compare with `samples_of`. The pass keeps its gradients."""
    return Sketcher([0], current.parameters).reference_sample(current, half_precision)


def sampled(
    model: nn.Module, losses_of: LossesOf, batch: Batch, positions: Sequence[int]
) -> tuple[TracedPass, list[GradSketch]]:
    """Rehearse the batch under the trace, and sketch the examples at `positions`."""
    sketcher = Sketcher(positions, unsharded_params(model))
    with dry_run(model) as state:
        finished = run_pass(model, losses_of, batch, state, sketcher if _is_short(model) else None)
    return finished, [] if finished.cause else sketcher.samples(finished)


def plain_sample(model: nn.Module, losses_of: LossesOf, batch: Batch) -> tuple[GradSketch, Tensor]:
    """The gradient of the batch's summed loss by the reference, and each example's loss.

    The pass has no randomness, and leaves the model and torch's generators alone.
    """
    sketcher, snapshot = Sketcher([0], unsharded_params(model)), Snapshot(model)
    on_gradient = sketcher.take_dense if _is_short(model) else None
    try:
        with _forked_generators(model), WithoutRandomness() as steady, snapshot.watching():
            current, losses, _ = run_reference(model, losses_of, batch, on_gradient)
    finally:
        snapshot.restore()
    return sketcher.reference_sample(current, steady.used_half_precision), losses


def _is_short(model: nn.Module) -> bool:
    """Whether memory is so short that each gradient must be sketched as it arrives."""
    return is_sharded(model) or has_memory_limit(model)


def _forked_generators(model: nn.Module) -> AbstractContextManager[None]:
    devices = {weight.device for weight in unsharded_params(model).values() if weight.is_cuda}
    return torch.random.fork_rng(devices)


def tolerance_for(samples: Sequence[GradSketch]) -> Tolerance:
    return HALF_PRECISION if any(each.half_precision for each in samples) else FULL_PRECISION


def difference(found: Sequence[GradSketch], expected: Sequence[GradSketch]) -> Difference:
    """Pooled over the pairs. An example that counts as zero on both sides agrees."""
    pairs = [
        (theirs if ours.counts_as_zero and not theirs.is_finite else ours, theirs)
        for ours, theirs in zip(found, expected, strict=True)
    ]
    whole = _norm([torch.tensor(sample.norm) for sample in expected])
    errors = {
        name: _relative(
            torch.cat([ours.sketches[name] for ours, _ in pairs]),
            torch.cat([theirs.sketches[name] for _, theirs in pairs]),
            _SMALLEST_SHARE * whole,
        )
        for name in expected[0].sketches
    }
    losses = torch.tensor([(ours.loss, theirs.loss) for ours, theirs in pairs]).T
    norms = torch.tensor([(ours.norm, theirs.norm) for ours, theirs in pairs]).T
    # A loss near zero is a difference of larger numbers, and carries their rounding.
    loss_error = _relative(losses[0], losses[1], floor=0.1)
    tolerance = tolerance_for([*found, *expected])
    return Difference(loss_error, _relative(norms[0], norms[1], 0), errors, tolerance)


def _norm(tensors: list[Tensor]) -> float:
    return float(torch.stack(tensors).double().nan_to_num(0, 0, 0).norm())


def _relative(found: Tensor, expected: Tensor, floor: float) -> float:
    compared = found.isfinite() | expected.isfinite()
    found, expected = found[compared].double(), expected[compared].double()
    error = (found - expected).norm() / max(float(expected.norm()), floor, 1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))


@contextmanager
def dry_run(model: nn.Module) -> Iterator[ModelState]:
    """Passes in here have no randomness, and leave the model and torch's generators alone."""
    state = ModelState(model)
    try:
        with _forked_generators(model), WithoutRandomness():
            yield state
    finally:
        state.restore()


def is_due(batches: int) -> bool:
    """Whether to compare again after this many, in case training has switched something on."""
    if torch_is_tested():
        return batches in _COMPARED_AGAIN_AT
    return batches < _UNTESTED_INTERVAL or batches % _UNTESTED_INTERVAL == 0


def spread_through(examples: Sequence[int]) -> list[int]:
    """The few to run alone: the first, the middle one and the last."""
    return list(dict.fromkeys([examples[0], examples[len(examples) // 2], examples[-1]]))


def trial_orders(count: int, few: Sequence[int]) -> list[tuple[int, ...]]:
    """Two batches that hold some of `few`, at other sizes and positions."""
    pair = (few[-1], few[0])
    return [(*range(1, count), 0), pair if count != 2 else (*pair, few[-1])]


def against_the_loop(
    model: nn.Module, losses_of: LossesOf, batch: Batch
) -> FallbackReason | Difference:
    """How far the trace is from the loop on this batch, or why it has no answer.

    No mark sees a batch's size or an example's position in it, so only this comparison does.
    """
    alone = spread_through(range(size_of(batch)))
    found, wanted = [], []
    # Never a larger batch than this one, which may be all that fits in memory.
    orders = (order[: size_of(batch)] for order in trial_orders(size_of(batch), alone))
    for order in dict.fromkeys(orders):
        present = [example for example in alone if example in order]
        positions = [order.index(example) for example in present]
        traced, samples = sampled(model, losses_of, pick(batch, order), positions)
        if traced.cause is not None:
            return traced.cause
        found += samples
        wanted += present
    looped = {e: plain_sample(model, losses_of, pick(batch, [e]))[0] for e in alone}
    return difference(found, [looped[example] for example in wanted])
