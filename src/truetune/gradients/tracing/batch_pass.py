"""Defines what a pass over a whole batch yields, whether it is traced or replayed."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf
from truetune.gradients.class_weights import ClassWeights
from truetune.gradients.factored.forms import GradForms, added
from truetune.gradients.fallback_reason import FallbackReason

OnGradient = Callable[[str, GradForms], GradForms]


class BatchPass(ABC):
    """Finds every example's gradient, and touches no `.grad`."""

    def __init__(
        self,
        model: nn.Module,
        parameters: dict[str, nn.Parameter],
        examples: int,
        class_weights: ClassWeights,
    ) -> None:
        self.model, self.parameters = model, parameters
        self.examples, self.class_weights = examples, class_weights
        self.gradients: dict[str, GradForms] = {}
        self.losses = torch.empty(0)
        self.metrics: dict[str, Tensor] = {}
        self.used_half_precision = False
        # If this is set, it is handed each gradient as it arrives and returns what to keep of it.
        self.on_gradient: OnGradient | None = None

    @property
    def reason(self) -> FallbackReason | None:
        """Says why `gradients` must not be used, if they must not."""
        return None

    @abstractmethod
    def run(self, losses_of: LossesOf, batch: Batch, on_gradient: OnGradient | None = None) -> Self:
        """Take the whole pass. After an error, a model that is not sharded is as it was."""

    def add_gradient(self, name: str, forms: GradForms) -> None:
        if self.on_gradient is not None:
            forms = self.on_gradient(name, forms)
        self.gradients[name] = added(self.gradients.get(name, ()), forms)

    def set_results(self, half: bool, names: list[str], losses: Tensor, *metrics: Tensor) -> None:
        self.used_half_precision, self.losses = half, losses.detach().clone()
        self.metrics = {n: each.detach().clone() for n, each in zip(names, metrics, strict=True)}
