"""Reduces a few examples' gradients to sketches, and compares those of two passes."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from truetune.backend import torch_private
from truetune.backend.precision import at_least_fp32, full_precision
from truetune.gradients.factored.forms import (
    Dense,
    GradForm,
    GradForms,
    Lookup,
    Outer,
    Streamed,
    zero_gradient,
)
from truetune.gradients.factored.ghost_norm import with_squared_norms
from truetune.gradients.reference import ReferencePass
from truetune.gradients.tracing.batch_pass import BatchPass

_KEPT_WHOLE = 1 << 14  # larger gradients are kept as a few random projections of each row
_PROJECTIONS = 4
# A parameter's error is relative to its gradient, or to this share of the whole if that is more.
_SMALLEST_SHARE = 0.01


@dataclass(frozen=True)
class GradSketch:
    """Holds one example's loss, gradient norm and gradients, as one pass gave them."""

    loss: float
    norm: float
    gradients: dict[str, Tensor]
    reached: frozenset[str]  # the parameters that the backward pass came to
    half_precision: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.norm)

    @property
    def counts_as_zero(self) -> bool:
        return not 0 < self.norm < math.inf


class Sketcher:
    """Takes each weight's gradients, and keeps a sketch of those at a few positions."""

    def __init__(self, positions: Sequence[int], weights: Mapping[str, Tensor]) -> None:
        self._positions, self._weights = positions, weights
        self._squares = torch.zeros(len(positions), dtype=torch.float64)
        self._sketches: dict[str, list[Tensor]] = {}

    def __call__(self, name: str, forms: GradForms) -> GradForms:
        if forms:
            forms, squares = with_squared_norms(forms, self._weights[name].device)
            self._squares += squares[0].cpu()[list(self._positions)]
        self._sketches[name] = [self._sketch_at(name, forms, k) for k in self._positions]
        return ()

    def _sketch_at(self, name: str, forms: GradForms, position: int) -> Tensor:
        """Returns a linear function of the gradient with the same norm, on average."""
        weight, own = self._weights[name], [form.of(position) for form in forms]
        shape, one = weight.shape, torch.ones(1, device=weight.device)
        with torch.no_grad(), full_precision(weight.device):
            is_large = weight.numel() > _KEPT_WHOLE and len(_long_axes(weight)) > 1
            if is_large and not weight.is_complex():
                directions = _directions(name, weight)
                own = [_projected(form, directions) for form in own]
                shape = torch.Size((weight.numel() // len(directions), _PROJECTIONS))
            total = zero_gradient(weight, shape)
            for form in own:
                form.add_to(total, one)
        return (torch.view_as_real(total) if total.is_complex() else total).flatten().cpu().double()

    def sketches(self, finished: BatchPass) -> list[GradSketch]:
        reached = frozenset(finished.gradients)
        for name in self._weights.keys() - self._sketches.keys():
            self(name, finished.gradients.pop(name, ()))
        losses = finished.losses.sum()[None] if finished.examples == 1 else finished.losses
        return self._of_positions(losses, reached, finished.used_half_precision)

    def take_dense(self, name: str, gradient: Tensor) -> None:
        """Takes a gradient of the reference, whose one example is at position 0."""
        self(name, (Dense(gradient[None]),))

    def reference_sketch(self, current: ReferencePass, half_precision: bool) -> GradSketch:
        for name, gradient in current.gradients.items():
            self.take_dense(name, gradient)
        reached = frozenset(self._sketches)
        for name in self._weights.keys() - reached:
            self(name, ())
        return self._of_positions(current.loss[None], reached, half_precision)[0]

    def _of_positions(
        self, losses: Tensor, reached: frozenset[str], half: bool
    ) -> list[GradSketch]:
        sketches = []
        for k, position in enumerate(self._positions):
            norm = float(self._squares[k].sqrt())
            gradients = {name: self._sketches[name][k] for name in self._weights}
            if not math.isfinite(norm):
                gradients = {name: torch.zeros_like(each) for name, each in gradients.items()}
            sketches.append(GradSketch(float(losses[position]), norm, gradients, reached, half))
        return sketches


def _long_axes(weight: Tensor) -> list[int]:
    """Returns the shape that `squeeze` would give. FSDP2 may have freed what a view needs."""
    return [size for size in weight.shape if size != 1]


def _directions(name: str, weight: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    width = weight.numel() // _long_axes(weight)[0]
    with torch_private.without_dispatch_modes():  # A trial would replace the draws with a constant.
        directions = torch.randn(width, _PROJECTIONS, generator=generator, device="cpu")
    return at_least_fp32(directions.to(weight)) / _PROJECTIONS**0.5


def _projected(form: GradForm, directions: Tensor) -> GradForm:
    """Multiplies one example's gradient by `directions`. Factors stay factors."""
    if isinstance(form, Outer | Streamed):
        return replace(form, right=form.right.to(directions) @ directions)
    if isinstance(form, Lookup) and form.values.shape[2:] == directions.shape[:1]:
        return replace(form, values=form.values.to(directions) @ directions)
    return Dense(form.materialize().to(directions).reshape(1, -1, len(directions)) @ directions)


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
    def agrees(self) -> bool:
        gradient = max(self.norm, *self.parameters.values())
        return self.loss <= self.tolerance.loss and gradient <= self.tolerance.gradient

    def __str__(self) -> str:
        name = max(self.parameters, key=self.parameters.__getitem__)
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
    whole = float(
        torch.tensor([each.norm for each in expected]).double().nan_to_num(0, 0, 0).norm()
    )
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


def _relative(found: Tensor, expected: Tensor, floor: float) -> float:
    compared = found.isfinite() | expected.isfinite()
    found, expected = found[compared].double(), expected[compared].double()
    error = (found - expected).norm() / max(float(expected.norm()), floor, 1e-30)
    return float(error.nan_to_num(torch.inf, torch.inf))
