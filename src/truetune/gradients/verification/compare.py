"""Compare the gradients of two passes without holding either in full."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.gradients.verification.sketches import GradSketch

# A parameter's error is relative to its gradient, or to this share of the whole if that is more.
_SMALLEST_SHARE = 0.01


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
    """Holds relative errors."""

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


def tolerance_for(sketches: Sequence[GradSketch]) -> Tolerance:
    return HALF_PRECISION if any(each.half_precision for each in sketches) else FULL_PRECISION


def difference(found: Sequence[GradSketch], expected: Sequence[GradSketch]) -> Difference:
    """Pools the errors of the pairs. An example that counts as zero on both sides agrees."""
    pairs = [
        (theirs if ours.counts_as_zero and not theirs.is_finite else ours, theirs)
        for ours, theirs in zip(found, expected, strict=True)
    ]
    whole = _norm([torch.tensor(sketch.norm) for sketch in expected])
    errors = {
        name: _relative(
            torch.cat([ours.gradients[name] for ours, _ in pairs]),
            torch.cat([theirs.gradients[name] for _, theirs in pairs]),
            _SMALLEST_SHARE * whole,
        )
        for name in expected[0].gradients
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
