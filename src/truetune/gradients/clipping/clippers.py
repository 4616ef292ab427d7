"""Clips the gradients of a traced pass, as a whole or layer by layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from truetune.backend.batch import Batch, LossesOf
from truetune.backend.precision import full_precision
from truetune.backend.rng import RandomState
from truetune.errors import TrainingError
from truetune.gradients.clipping.core import Clipping, Shares
from truetune.gradients.factored.buckets import Bucket, take_buckets
from truetune.gradients.factored.forms import Dense, GradForms, zero_gradient
from truetune.gradients.factored.ghost_norm import (
    in_cheapest_form,
    total_squared_norms,
    with_squared_norms,
)
from truetune.gradients.tracing.batch_pass import BatchPass

# Beyond this share of a squared norm, the slack for rounding would visibly over-clip an example.
_MOST_SLACK = 1e-3


def rounding_is_negligible(squares: Tensor) -> Tensor:
    """Answers for each example, given its `squared_norms`."""
    return ~(squares[1] > _MOST_SLACK * squares[0])


@dataclass(frozen=True)
class ClippedSum:
    """Each example's part is within the bound. Adding the sum up frees it, so that works once."""

    forms: dict[str, GradForms]
    factors: Mapping[str, Tensor]  # for each weight, one an example
    norms: Tensor  # of the whole gradients, before clipping
    norms_are_tight: bool
    buckets: list[Bucket] = field(default_factory=list)  # of weights that have one factor for all

    def move_to(self, total: Tensor, name: str) -> None:
        while self.buckets:
            self.forms.update(self.buckets.pop().by_name())
        add_weighted(total, self.forms.pop(name, ()), self.factors[name])

    def move_all_to(self, totals: Mapping[str, Tensor]) -> None:
        while self.buckets:
            bucket = self.buckets.pop()
            bucket.add_to(totals, self.factors[next(iter(bucket.shapes))])
        for name in list(self.forms):
            self.move_to(totals[name], name)


def add_weighted(total: Tensor, forms: GradForms, weights: Tensor) -> None:
    with torch.no_grad(), full_precision(total.device):
        for form in forms:
            form.add_to(total, weights)


class FlatClipper:
    """Scales each example's whole gradient to a norm of at most `clipping.bound`.

    That bound is the sum's sensitivity. A gradient that is not finite counts as zero.

    Every example's gradient has to be kept until all norms are known, which would undo activation
    checkpointing. What does not fit gives up its norms and is dropped, and a second pass adds it.
    """

    def __init__(
        self, traced: BatchPass, clipping: Clipping, memory_limit: float | None = None
    ) -> None:
        """With a `memory_limit`, in bytes, make it just before the pass, as its `on_gradient`."""
        self._traced, self._clipping, self._free_bytes = traced, clipping, memory_limit
        self._device = next(iter(traced.parameters.values())).device
        self._generators = None if memory_limit is None else RandomState(traced.model)
        self._arrived: set[str] = set()
        self.dropped: dict[str, Tensor] = {}  # the squared norms of what was not kept
        self.norm_incomplete = False  # a gradient came in parts, whose norms do not add

    def __call__(self, name: str, forms: GradForms) -> GradForms:
        if self._free_bytes is None or not forms:
            return forms
        size, is_a_part = sum(form.nbytes for form in forms), name in self._arrived
        self._arrived.add(name)
        self.norm_incomplete |= name in self.dropped
        if size <= self._free_bytes or is_a_part:
            self._free_bytes -= size
            return forms
        self.dropped[name] = with_squared_norms(forms, self._device)[1]
        return ()

    def clipped(self) -> ClippedSum:
        """Takes the gradients out of the finished pass."""
        traced, device = self._traced, self._device
        gradients = {name: forms for name, forms in traced.gradients.items() if forms}
        traced.gradients = {}
        with torch.no_grad(), full_precision(device):
            for name, forms in gradients.items():
                gradients[name] = in_cheapest_form(forms)
            buckets = take_buckets(gradients)
            parts = total_squared_norms([*gradients.values(), *((b.dense,) for b in buckets)])
        nothing = torch.zeros(2, traced.examples, device=device)
        parts = [nothing, *self.dropped.values(), *(part.to(device) for part in parts)]
        squares = torch.stack(parts).sum(0)
        shares = traced.class_weights.shares()
        norms = squares[0].sqrt() / shares.divisor
        finite = norms.isfinite()
        all_finite, are_tight = (
            torch.stack([finite, rounding_is_negligible(squares)]).all(1).tolist()
        )
        if not all_finite:  # A factor of zero is not enough, as zero times NaN is NaN.
            for name, forms in gradients.items():
                gradients[name] = tuple(form.only(finite) for form in forms)
            buckets = [replace(each, dense=each.dense.only(finite)) for each in buckets]
        factors = dict.fromkeys(traced.parameters, shares.factors(norms, self._clipping.bound))
        return ClippedSum(gradients, factors, norms, are_tight, buckets)

    def add_dropped(
        self, second: BatchPass, losses_of: LossesOf, batch: Batch, clipped: ClippedSum
    ) -> None:
        """Take the `second` pass, with the same dropout, and add what was dropped to each `.grad`.

        This adds straight to `.grad`, so after an error the step cannot go on.
        """
        waiting = dict(self.dropped)

        def add(name: str, forms: GradForms) -> GradForms:
            if forms and name in waiting:
                self._add(name, forms, clipped.factors[name], waiting.pop(name)[0])
            return ()

        assert self._generators is not None
        self._generators.restore()
        if second.run(losses_of, batch, add).reason or waiting:
            raise TrainingError(
                "The model ran differently the second time, so its gradients cannot be clipped in "
                "two passes. Raise --clipping_memory."
            )

    def _add(self, name: str, forms: GradForms, factors: Tensor, allowed: Tensor) -> None:
        """No part may be longer than it was measured, so the bound holds even if they differ."""
        forms, (squares, _) = with_squared_norms(forms, self._device)
        counts = (factors > 0) & squares.isfinite()
        factors = factors * (allowed / squares).sqrt().where(squares > allowed, 1)
        weight = self._traced.parameters[name]
        if weight.grad is None:
            weight.grad = zero_gradient(weight)
        add_weighted(
            weight.grad, tuple(form.only(counts) for form in forms), factors.where(counts, 0)
        )


class PerLayerClipper:
    """Scales each tensor of an example's gradient to its share of `clipping.bound`.

    The shares' squares sum to at most 1, so the bound is the sum's sensitivity. A gradient that is
    not finite counts as zero for that tensor alone.

    No tensor waits for the others' norms, so there is never a second pass. As a pass's
    `on_gradient`, the clipper never holds more than one whole gradient of the model.
    """

    def __init__(self, traced: BatchPass, clipping: Clipping) -> None:
        self._traced, self._weights, self._clipping = traced, traced.parameters, clipping
        self._device = next(iter(self._weights.values())).device
        self._arrived: set[str] = set()
        self._sums: dict[str, Tensor] = {}
        self._squares: list[Tensor] = []
        self._bounds: list[float] = []  # one for each of `_squares`
        self.norm_incomplete = False  # a gradient came in parts, whose norms do not add

    def __call__(self, name: str, forms: GradForms) -> GradForms:
        if not forms:
            return forms
        weight, is_a_part = self._weights[name], name in self._arrived
        self._arrived.add(name)
        self.norm_incomplete |= name in self._sums
        is_small = sum(form.nbytes for form in forms) <= weight.nbytes
        if is_a_part or is_small or self._traced.class_weights.pending:
            return forms
        self._sums[name] = zero_gradient(weight)
        shares = self._traced.class_weights.shares()
        add_weighted(self._sums[name], *self._with_factors(name, forms, shares))
        return ()

    def clipped(self) -> ClippedSum:
        """Takes the gradients out of the finished pass."""
        finished, one = self._traced, torch.ones(1, device=self._device)
        forms: dict[str, GradForms] = {
            name: (Dense(self._sums.pop(name)[None]),) for name in [*self._sums]
        }
        factors, shares = dict.fromkeys(self._weights, one), finished.class_weights.shares()
        while finished.gradients:
            name, kept = finished.gradients.popitem()
            if kept:
                forms[name], factors[name] = self._with_factors(name, kept, shares)
        nothing = torch.zeros(2, finished.examples, device=self._device)
        squares = torch.stack([nothing, *self._squares], 1)  # [2, tensors, examples]
        bounds = torch.tensor([0.0, *self._bounds], device=self._device)[:, None]
        is_exact = rounding_is_negligible(squares) | (squares[0] <= bounds**2)
        return ClippedSum(forms, factors, squares[0].sum(0).sqrt(), bool(is_exact.all()))

    def _with_factors(
        self, name: str, forms: GradForms, shares: Shares
    ) -> tuple[GradForms, Tensor]:
        forms, squares = with_squared_norms(forms, self._device)
        squares = squares / shares.divisor**2
        bound = self._clipping.layer_bound(name, len(self._weights))
        self._squares.append(squares)
        self._bounds.append(bound)
        norms = squares[0].sqrt()
        with torch.no_grad():
            finite = tuple(form.only(norms.isfinite()) for form in forms)
        return finite, shares.factors(norms, bound)


Clipper = FlatClipper | PerLayerClipper


def clipper_for(
    traced: BatchPass, clipping: Clipping, memory_limit: float | None = None
) -> Clipper:
    if clipping.style == "by_layer":
        return PerLayerClipper(traced, clipping)
    return FlatClipper(traced, clipping, memory_limit)
