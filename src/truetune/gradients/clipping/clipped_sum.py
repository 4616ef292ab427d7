"""From every example's gradient, as a traced pass gives it, to their clipped sum."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.backend.precision import full_precision
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.factored.forms import GradForms
from truetune.gradients.factored.ghost_norm import Grams, in_cheapest_form, squared_norms
from truetune.gradients.tracing.traced_pass import TracedPass

# Beyond this share of a squared norm, the slack for rounding would visibly over-clip an example.
_MOST_SLACK = 1e-3


def rounding_is_negligible(squares: Tensor) -> Tensor:
    """For each example, given its `squared_norms`."""
    return ~(squares[1] > _MOST_SLACK * squares[0])


@dataclass(frozen=True)
class ClippedSum:
    """A sum that is not added up yet. It can be only once, as its terms are freed on the way."""

    terms: dict[str, GradForms]
    factors: Mapping[str, Tensor]  # for each weight, one an example
    norms: Tensor  # of the whole gradients, before clipping
    norms_are_tight: bool

    def move_to(self, total: Tensor, name: str) -> None:
        add_weighted(total, self.terms.pop(name, ()), self.factors[name])

    def move_all_to(self, totals: Mapping[str, Tensor]) -> None:
        for name in list(self.terms):
            self.move_to(totals[name], name)


def add_weighted(total: Tensor, terms: GradForms, weights: Tensor) -> None:
    with torch.no_grad(), full_precision(total.device):
        for term in terms:
            term.add_to(total, weights)


class PerExampleGrads:
    """The gradients that a pass found, and an upper bound on each example's norm."""

    def __init__(self, finished: TracedPass, dropped: Iterable[Tensor] = ()) -> None:
        """`dropped` holds the squared norms of gradients that the pass did not keep."""
        self.parameters = finished.parameters
        device = next(iter(self.parameters.values())).device
        self._terms, finished.gradients = finished.gradients, {}
        squares = sum(dropped, torch.zeros(2, finished.examples, device=device))
        grams = Grams()
        with torch.no_grad(), full_precision(device):
            for name, terms in self._terms.items():
                if terms:
                    self._terms[name] = in_cheapest_form(terms)
                    squares = squares + squared_norms(self._terms[name], grams).to(device)
        self._shares = finished.class_weights.shares()
        self.norms = squares[0].sqrt() / self._shares.divisor
        finite = self.norms.isfinite()
        all_finite, self.norms_are_tight = (
            torch.stack([finite, rounding_is_negligible(squares)]).all(1).tolist()
        )
        if not all_finite:  # a weight of zero is not enough: zero times NaN is NaN
            for name, terms in self._terms.items():
                self._terms[name] = tuple(term.only(finite) for term in terms)

    def clipped(self, clipping: Clipping) -> ClippedSum:
        """Each example adds a gradient whose whole norm is at most `clipping.bound`."""
        each = self._shares.factors(clipping.factors, self.norms)
        factors = dict.fromkeys(self.parameters, each)
        return ClippedSum(self._terms, factors, self.norms, self.norms_are_tight)
