"""One step of DP-SGD, from which the sampler, the noise and the event to account all derive."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from truetune.errors import InputError
from truetune.privacy.accounting.epsilon import Phase
from truetune.privacy.randomness import SecretKey
from truetune.privacy.sampling import poisson_draw


@dataclass(frozen=True)
class Mechanism:
    """The Poisson-sampled Gaussian mechanism on a sum of clipped gradients.

    Every field is public or noised, and none is computed exactly from the records. Adding or
    removing a unit then changes a step only through the sum, whose sensitivity is `max_grad_norm`.
    """

    sample_rate: float
    expected_batch_size: int  # the divisor of the noisy sum
    noise_multiplier: float
    max_grad_norm: float
    clipping: Literal["flat", "by_layer"] = "flat"

    def __post_init__(self) -> None:
        if not 0 < self.expected_batch_size < math.inf:
            raise InputError(f"The batch size must be above 0, not {self.expected_batch_size}.")
        if not 0 < self.max_grad_norm < math.inf:
            raise InputError(
                f"The clipping norm must be above 0 and finite, not {self.max_grad_norm}."
            )
        self.phase(0)  # The accountant has limits on the noise and the rate.

    def sample(self, key: SecretKey, step: int, units: int) -> np.ndarray:
        """The indices that this step draws, out of `units` records or users."""
        return poisson_draw(key, step, units, self.sample_rate)

    @property
    def noise_std(self) -> float:
        """The deviation of the noise on each coordinate of the clipped sum, before any division."""
        return self.noise_multiplier * self.max_grad_norm

    def phase(self, steps: int) -> Phase:
        """The event that the accountant is told for so many steps."""
        return Phase(self.noise_multiplier, self.sample_rate, steps)
