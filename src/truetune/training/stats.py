"""A step's loss and counts, for the log. They are exact, so no weight may depend on them."""

import operator
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from truetune.distributed.process_group import Ranks
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import ClipResult
from truetune.training.optim.loss_scale import OVERFLOW
from truetune.training.terminal import Log

NOT_FINITE = "Lower --learning_rate, add a warm-up, or check the model's weights."


@dataclass(frozen=True)
class StepStats:
    """The mean loss is kept as two sums, so that the figures of several steps add."""

    total: float = 0.0
    weight: float = 0
    clipped: float = 0  # how many of a private run's examples
    not_finite: float = 0

    def __add__(self, other: "StepStats") -> "StepStats":
        return StepStats(*map(operator.add, astuple(self), astuple(other)))

    @property
    def mean(self) -> float | None:
        return self.total / self.weight if self.weight else None


class StatsSum:
    """Adds up a step's figures on the device, so that no micro-batch waits for them."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def add(self, *figures: Tensor) -> None:
        self._parts.append(torch.stack([figure.detach().double() for figure in figures]))

    def take(self, ranks: Ranks) -> StepStats:
        """A collective."""
        parts, self._parts = self._parts, []
        ours = StepStats(*torch.stack(parts).sum(0).tolist()) if parts else StepStats()
        return StepStats(*ranks.all_reduce_sum(*astuple(ours)))


class ClippingStats:
    """Collects a private step's figures, and logs once what is slow or was counted as zero."""

    def __init__(self, ranks: Ranks, log: Log, logs_fallbacks: bool) -> None:
        self._ranks, self._log, self._logs_fallbacks = ranks, log, logs_fallbacks
        self._sum, self._remarks, self._logged = StatsSum(), set[str](), set[str]()

    def add(self, result: ClipResult, clipping: Clipping) -> None:
        finite, is_clipped = result.losses.isfinite(), result.norms > clipping.bound
        total = result.losses.where(finite, 0).sum() / clipping.loss_scale
        lost = (~result.norms.isfinite()).sum()
        self._sum.add(total, finite.sum(), (is_clipped & finite).sum(), lost)
        if self._logs_fallbacks and result.method == "loop" and len(result.losses) > 1:
            self._remarks.add(
                f"Taking one example at a time, which is exact but slower: {result.reason}"
            )
        if result.replay_problem and not result.losses.is_cpu:  # A CPU hardly notices.
            self._remarks.add(
                f"Tracing every pass, which is slower than a replay: {result.replay_problem}"
            )

    def take(self, clipping: Clipping) -> StepStats:
        """A collective."""
        stats, ranks = self._sum.take(self._ranks), self._ranks
        if stats.not_finite:
            remedy = NOT_FINITE if clipping.loss_scale == 1 else OVERFLOW
            self._remarks.add(f"Some gradients are not finite, and count as zero. {remedy}")
        if ranks.all_reduce_max(len(self._remarks - self._logged)):
            for line in sorted(set().union(*ranks.all_gather(self._remarks)) - self._logged):
                self._logged.add(line)
                self._log(line)
        return stats
