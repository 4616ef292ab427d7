"""How a step's examples become its gradient: the one place where private runs differ."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

from truetune.errors import TrainingError
from truetune.gradients import backward_clipped
from truetune.gradients.clipped import gradient_totals
from truetune.gradients.passes import trainable
from truetune.privacy.noise import add_noise
from truetune.training.feed import MicroBatch
from truetune.training.plan import PoissonPlan, Step

LossesOf = Callable[..., Tensor]

_WAY_OUT = "Lower --learning_rate, add a warm-up, or check the model's weights."


@dataclass(frozen=True)
class Tally:
    """A weighted mean of losses, kept as two sums so that tallies add."""

    total: float = 0.0
    weight: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.total + other.total, self.weight + other.weight)

    @property
    def mean(self) -> float | None:
        return self.total / self.weight if self.weight else None


class Gradients(Protocol):
    def accumulate(self, batch: MicroBatch) -> None:
        """Add the micro-batch's share to each `.grad`."""

    def finish(self, step: Step) -> Tally:
        """Leave the step's gradient in each `.grad`, and give the step's loss."""


class PlainGradients:
    """The gradient of the mean loss over all the step's targets."""

    def __init__(self, model: nn.Module, losses_of: LossesOf) -> None:
        self._model, self._losses_of, self._tally = model, losses_of, Tally()

    def accumulate(self, batch: MicroBatch) -> None:
        total = (self._losses_of(self._model, batch.tensors) * batch.target_counts).sum()
        total.backward()
        self._tally += Tally(total.item(), int(batch.target_counts.sum()))

    def finish(self, step: Step) -> Tally:
        tally, self._tally = self._tally, Tally()
        if not math.isfinite(tally.total):
            raise TrainingError(f"The loss is {tally.total} at step {step.number}. {_WAY_OUT}")
        for weight in trainable(self._model).values():
            if weight.grad is not None:
                weight.grad.div_(tally.weight)
        return tally


class PrivateGradients:
    """Each example's gradient clipped; their sum noised once and divided by its expected count.

    What the examples hold, and how many were drawn, changes nothing but that sum.
    """

    def __init__(
        self, model: nn.Module, losses_of: LossesOf, plan: PoissonPlan, say: Callable[[str], None]
    ) -> None:
        self._model, self._losses_of, self._tally = model, losses_of, Tally()
        self._mechanism, self._key, self._say = plan.mechanism, plan.key, say
        self._reasons_told: set[str | None] = set()

    def accumulate(self, batch: MicroBatch) -> None:
        max_norm = self._mechanism.max_grad_norm
        clipped = backward_clipped(self._model, self._losses_of, batch.tensors, max_norm)
        finite = clipped.losses[clipped.losses.isfinite()]
        self._tally += Tally(finite.sum().item(), len(finite))
        looped = clipped.method == "loop" and len(clipped.losses) > 1
        if looped and clipped.reason not in self._reasons_told:
            self._reasons_told.add(clipped.reason)
            self._say(f"Taking one example at a time, which is exact but slower: {clipped.reason}")

    def finish(self, step: Step) -> Tally:
        # A weight that no example used gets noise too, or its standing still would give that away.
        sums = gradient_totals(self._model)
        add_noise(sums, self._mechanism.noise_std, self._key, step.number)
        for noisy_sum in sums.values():
            noisy_sum.div_(self._mechanism.expected_batch_size)
        tally, self._tally = self._tally, Tally()
        return tally


def require_finite_weights(model: nn.Module) -> None:
    """Reads only the weights that would be released, so in a private run it costs no epsilon."""
    for name, weight in trainable(model).items():
        if not weight.isfinite().all():
            raise TrainingError(f"Training left {name} with values that are not finite. {_WAY_OUT}")
