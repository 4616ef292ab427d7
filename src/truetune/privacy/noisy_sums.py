"""Gaussian releases of clipped sums, which together cost as much as one Gaussian mechanism."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from truetune.errors import PrivacyError
from truetune.privacy.noise import add_noise
from truetune.privacy.randomness import SecretKey

_ROUNDING = 2.0**-34  # the most that half a million additions in fp64 can err by


class OuterProducts(NamedTuple):
    """A matrix for each of some units: the outer products of its rows, added up."""

    left: Tensor  # [units, rows, m]
    right: Tensor  # [units, rows, n]
    shares: Tensor | float = 1.0  # of the bound, for each unit; class weights lower them


class NoisySums:
    """Each release takes a share of mu^2 = 1 / noise_multiplier^2, and may depend on earlier ones.

    Under Gaussian DP the shares add, so all of them cost one Gaussian mechanism with that noise.
    """

    def __init__(self, noise_multiplier: float, key: SecretKey) -> None:
        self.noise_multiplier, self._key = noise_multiplier, key
        self.share_left, self._released = 1.0, 0

    def std(self, share: float) -> float:
        """The deviation of the noise on each coordinate of a sum whose bound is 1."""
        return self.noise_multiplier / math.sqrt(share)

    def release(
        self, parts: Iterable[OuterProducts], shape: tuple[int, int], bound: float, share: float
    ) -> Tensor:
        """Clips each unit's matrix to the norm `bound`, and returns their noised sum.

        A unit may come only once in `parts`. One whose matrix is not finite counts as zero.
        """
        if not 0 < share <= self.share_left:
            raise PrivacyError("The private head asked for more than its share of the budget.")
        self.share_left, self._released = self.share_left - share, self._released + 1
        total = torch.zeros(shape, dtype=torch.float64, device="cpu")
        for left, right, shares in parts:
            left, right = left.double(), right.double()
            products = (left @ left.mT) * (right @ right.mT)
            # Where a unit's rows nearly cancel, rounding could hide its norm, so that is added.
            rounding = _ROUNDING * products.diagonal(0, 1, 2).sqrt().sum(1).square()
            norms = (products.sum((1, 2)).abs() + rounding).sqrt()
            factors = (torch.as_tensor(shares).clamp(0, 1) / norms).clamp(max=1 / bound)
            if not (kept := (norms + factors).isfinite()).all():
                left, right, factors = left[kept], right[kept], factors[kept]
            total += left.flatten(0, 1).T @ (right * factors[:, None, None]).flatten(0, 1)
        add_noise({f"head {self._released}": total}, self.std(share), self._key, step=0)
        return total * bound
