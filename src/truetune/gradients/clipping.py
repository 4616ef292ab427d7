"""From every example's gradient to their clipped sum."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from truetune.gradients.norms import Grams, full_precision, in_cheapest_form, squared_norms
from truetune.gradients.passes import Pass

# Beyond this share of a squared norm, the slack for rounding would visibly over-clip an example.
_MOST_SLACK = 1e-3


def clip_factors(norms: Tensor, max_norm: float) -> Tensor:
    """Scales that bring each finite gradient's norm to at most `max_norm`; 0 for the others."""
    return torch.where(norms.isfinite(), (max_norm / norms).clamp(max=1), 0)


class ExampleGradients:
    """The gradients that a pass found, and an upper bound on each example's norm."""

    def __init__(self, finished: Pass, dropped: Iterable[Tensor] = ()) -> None:
        """`dropped` holds the squared norms of gradients that the pass did not keep."""
        self.parameters = finished.parameters
        self._device = next(iter(self.parameters.values())).device
        self._terms, finished.gradients = finished.gradients, {}
        squares = sum(dropped, torch.zeros(2, finished.examples, device=self._device))
        grams = Grams()
        with torch.no_grad(), full_precision(self._device):
            for name, terms in self._terms.items():
                if terms:
                    self._terms[name] = in_cheapest_form(terms)
                    squares = squares + squared_norms(self._terms[name], grams).to(self._device)
        self.norms = squares[0].sqrt()
        finite, tight = self.norms.isfinite(), ~(squares[1] > _MOST_SLACK * squares[0])
        all_finite, self.norms_are_tight = torch.stack([finite, tight]).all(1).tolist()
        if not all_finite:  # a weight of zero is not enough: zero times NaN is NaN
            for name, terms in self._terms.items():
                self._terms[name] = tuple(term.only(finite) for term in terms)

    def add_to(self, total: Tensor, name: str, weights: Tensor) -> None:
        """Add the weighted sum of the examples' gradients of one parameter."""
        with torch.no_grad(), full_precision(self._device):
            for term in self._terms.get(name, ()):
                term.add_to(total, weights)

    def move_to(self, total: Tensor, name: str, weights: Tensor) -> None:
        """`add_to`, freeing the parameter's terms."""
        self.add_to(total, name, weights)
        self._terms.pop(name, None)

    def add_clipped(self, totals: Mapping[str, Tensor], max_norm: float) -> None:
        """Add the clipped sum to `totals`. It can be done only once."""
        factors = clip_factors(self.norms, max_norm)
        for name in list(self._terms):
            self.move_to(totals[name], name, factors)
