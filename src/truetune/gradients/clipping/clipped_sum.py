"""Holds the clipped sum that a clipper makes of a traced pass."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from truetune.backend.precision import full_precision
from truetune.gradients.factored.forms import GradForms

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

    def move_to(self, total: Tensor, name: str) -> None:
        add_weighted(total, self.forms.pop(name, ()), self.factors[name])

    def move_all_to(self, totals: Mapping[str, Tensor]) -> None:
        for name in list(self.forms):
            self.move_to(totals[name], name)


def add_weighted(total: Tensor, forms: GradForms, weights: Tensor) -> None:
    with torch.no_grad(), full_precision(total.device):
        for form in forms:
            form.add_to(total, weights)
