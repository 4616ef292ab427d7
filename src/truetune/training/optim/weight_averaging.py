"""`--average_weights`: release a running mean of the weights, in which some noise cancels."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from truetune.backend.parameters import trainable
from truetune.distributed.mesh import local_shard
from truetune.training.checkpoint.checkpointer import Stateful

# Step t counts about as t to this power, so most of the mean is from the run's last tenth.
_POWER = 8


class WeightAverage(Stateful):
    """It reads only weights that the guarantee already covers. When off, it holds nothing."""

    def __init__(self, model: nn.Module, is_on: bool) -> None:
        self._weights = trainable(model) if is_on else {}
        self.means = {name: weight.detach().clone() for name, weight in self._weights.items()}
        self._is_in_the_model = False

    def state_dict(self) -> dict[str, Tensor]:
        return self.means

    def add_step(self, number: int) -> None:
        for mean, weight in self._pairs():
            mean.lerp_(weight, (_POWER + 1) / (number + _POWER))

    def settle(self) -> None:
        """Training is over: the mean becomes the model."""
        self._swap()
        self._is_in_the_model = True

    def _swap(self) -> None:
        for mean, weight in self._pairs():
            held = weight.clone()
            weight.copy_(mean)
            mean.copy_(held)

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        if self._is_in_the_model:
            yield
            return
        self.settle()
        try:
            yield
        finally:
            self._swap()
            self._is_in_the_model = False

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for name, weight in self._weights.items():
            yield local_shard(self.means[name]), local_shard(weight.detach())
