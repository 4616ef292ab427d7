"""Clips each trainable tensor of a traced pass on its own, to its share of the bound.

No tensor waits for the others' norms, so its gradients can be summed and freed as they arrive, and
there is never a second pass.
"""

from functools import partial

import torch
from torch import Tensor

from truetune.gradients.clipping.clipped_sum import ClippedSum, add_weighted, rounding_is_negligible
from truetune.gradients.clipping.core import Clipping, Shares, clip_factors
from truetune.gradients.factored.forms import Dense, GradForms
from truetune.gradients.factored.ghost_norm import with_squared_norms
from truetune.gradients.tracing.traced_pass import TracedPass


class PerLayerClipper:
    """Scales each tensor of an example's gradient to its share of `clipping.bound`.

    The shares' squares sum to at most 1, so the bound is the sum's sensitivity. A gradient that is
    not finite counts as zero for that tensor alone. As a pass's `on_gradient`, the clipper never
    holds more than one whole gradient of the model.
    """

    def __init__(self, traced: TracedPass, clipping: Clipping) -> None:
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
        self._sums[name] = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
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
        return finite, shares.factors(partial(clip_factors, max_norm=bound), norms)
