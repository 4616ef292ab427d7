"""Clips the whole gradients of a traced pass, within a limit on memory.

Every example's gradient has to be kept until all norms are known, which would undo activation
checkpointing. What does not fit gives up its norms and is dropped, and a second pass adds it.
"""

import torch
from torch import Tensor

from truetune.backend.batch import Batch, LossesOf
from truetune.backend.precision import full_precision
from truetune.backend.rng import RandomState
from truetune.errors import TrainingError
from truetune.gradients.clipping.clipped_sum import ClippedSum, add_weighted, rounding_is_negligible
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.factored.forms import GradForms
from truetune.gradients.factored.ghost_norm import (
    Grams,
    in_cheapest_form,
    squared_norms,
    with_squared_norms,
)
from truetune.gradients.tracing.traced_pass import TracedPass


class FlatClipper:
    """Scales each example's whole gradient to a norm of at most `clipping.bound`.

    That bound is the sum's sensitivity. A gradient that is not finite counts as zero.
    """

    def __init__(
        self, traced: TracedPass, clipping: Clipping, memory_limit: float | None = None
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
        traced, device, grams = self._traced, self._device, Grams()
        gradients, traced.gradients = traced.gradients, {}
        squares = sum(self.dropped.values(), torch.zeros(2, traced.examples, device=device))
        with torch.no_grad(), full_precision(device):
            for name, forms in gradients.items():
                if forms:
                    gradients[name] = in_cheapest_form(forms)
                    squares = squares + squared_norms(gradients[name], grams).to(device)
        shares = traced.class_weights.shares()
        norms = squares[0].sqrt() / shares.divisor
        finite = norms.isfinite()
        all_finite, are_tight = (
            torch.stack([finite, rounding_is_negligible(squares)]).all(1).tolist()
        )
        if not all_finite:  # A factor of zero is not enough, as zero times NaN is NaN.
            for name, forms in gradients.items():
                gradients[name] = tuple(form.only(finite) for form in forms)
        factors = dict.fromkeys(traced.parameters, shares.factors(self._clipping.factors, norms))
        return ClippedSum(gradients, factors, norms, are_tight)

    def add_dropped(self, losses_of: LossesOf, batch: Batch, clipped: ClippedSum) -> None:
        """Take the pass again, with the same dropout, and add what was dropped to each `.grad`.

        This adds straight to `.grad`, so after an error the step cannot go on.
        """
        first, waiting = self._traced, dict(self.dropped)

        def add(name: str, forms: GradForms) -> GradForms:
            if forms and name in waiting:
                self._add(name, forms, clipped.factors[name], waiting.pop(name)[0])
            return ()

        assert self._generators is not None
        first.state.restore()
        self._generators.restore()
        second = TracedPass(first.model, first.examples, first.state, first.trace.kernels)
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
            weight.grad = torch.zeros_like(weight)
        add_weighted(
            weight.grad, tuple(form.only(counts) for form in forms), factors.where(counts, 0)
        )
