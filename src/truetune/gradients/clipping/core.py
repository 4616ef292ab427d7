"""Defines the clipping styles. Their bound is the sensitivity of a sum of gradients."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


def clip_factors(norms: Tensor, max_norm: float) -> Tensor:
    """Returns scales that bring each finite norm to at most `max_norm`, and 0 for the others."""
    return torch.where(norms.isfinite(), (max_norm / norms).where(norms > max_norm, 1), 0)


@dataclass(frozen=True)
class Clipping:
    """In every style, what an example adds to the sum has a norm of at most `bound`."""

    max_norm: float
    style: Literal["flat", "by_layer"] = "flat"
    loss_scale: float = 1.0  # the gradients are this many times their true size
    shares: Mapping[str, float] | None = None  # of the bound, for each tensor clipped by layer

    def __post_init__(self) -> None:
        if self.shares is not None and not math.hypot(*self.shares.values()) <= 1 + 1e-6:
            raise ValueError("The squares of the layers' shares must sum to at most 1.")

    @property
    def bound(self) -> float:
        return self.max_norm * self.loss_scale

    def layer_bound(self, name: str, tensors: int) -> float:
        """Returns the bound of one of that many trainable tensors, for clipping by layer."""
        if self.shares is None:
            return self.bound / math.sqrt(tensors)
        return self.bound * self.shares[name]


@dataclass(frozen=True)
class Shares:
    """Each example's gradient is divided by its `divisor`, clipped, and multiplied by its `share`.

    A share is held to at most 1, so the bound holds. Both depend on that example alone.
    """

    divisor: Tensor | float = 1.0
    share: Tensor | None = None  # None is the whole

    def factors(self, norms: Tensor, bound: float) -> Tensor:
        """Returns the scale of each gradient, given its norm after the division."""
        share = 1.0 if self.share is None else self.share.clamp(0, 1)
        return clip_factors(norms, bound) * (share / self.divisor)
