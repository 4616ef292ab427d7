"""The one description of a private run, from which sampling, noise and accounting all derive."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from truetune.errors import InputError
from truetune.privacy.accounting import Phase, check_delta, noise_for


@dataclass(frozen=True)
class Mechanism:
    """`steps` Poisson draws, whose gradients are each clipped, then summed and noised once."""

    records: int
    expected_batch_size: int
    steps: int
    noise_multiplier: float
    max_grad_norm: float
    delta: float
    clipping: Literal["flat", "automatic", "by_layer"] = "flat"  # all keep `max_grad_norm`

    def __post_init__(self) -> None:
        if not self.records >= 1:
            raise InputError(f"A private run needs at least one record, not {self.records}.")
        if not 0 < self.expected_batch_size < math.inf:
            raise InputError(f"The batch size must be above 0, not {self.expected_batch_size}.")
        if not 0 < self.max_grad_norm < math.inf:
            raise InputError(
                f"The clipping norm must be above 0 and finite, not {self.max_grad_norm}."
            )
        check_delta(self.delta, self.phase().steps)

    @classmethod
    def calibrated(
        cls,
        *,
        records: int,
        expected_batch_size: int,
        steps: int,
        target_epsilon: float,
        max_grad_norm: float,
        delta: float,
    ) -> Self:
        """The mechanism with just enough noise for all its steps to stay within the target."""
        noiseless = cls(records, expected_batch_size, steps, 0.0, max_grad_norm, delta)
        noise = noise_for(target_epsilon, noiseless.sample_rate, steps, delta)
        return replace(noiseless, noise_multiplier=noise)

    @property
    def sample_rate(self) -> float:
        """Each record's chance of being drawn in a step."""
        return min(1.0, self.expected_batch_size / self.records)

    @property
    def noise_std(self) -> float:
        """The deviation of the noise on each coordinate of the clipped sum, before any division."""
        return self.noise_multiplier * self.max_grad_norm

    def phase(self, steps: int | None = None) -> Phase:
        """What the accountant is told about `steps` steps, by default all that are planned."""
        return Phase(
            self.noise_multiplier, self.sample_rate, self.steps if steps is None else steps
        )
