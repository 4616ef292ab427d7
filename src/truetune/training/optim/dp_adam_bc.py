"""AdamW that takes the known variance of the noise out of its second moment.

With noise in it, that moment is nearly the same for every coordinate, and Adam acts as SGD with
momentum (Tang, Shpilevskiy and Lécuyer, 2024).
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truetune.distributed.mesh import local_shard


class CorrectedAdamW(Optimizer):
    """Divides by sqrt(max(v - the noise's variance, the standard error of v)).

    That floor needs no tuning: a signal that v cannot tell from noise is taken to be of that size.
    With no noise this is AdamW.
    """

    def __init__(
        self, groups: Any, lr: float, betas: tuple[float, float], eps: float, noise_std: float
    ) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self._variance = noise_std**2

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                self._move(weight, group)

    def _move(self, weight: Tensor, group: dict[str, Any]) -> None:
        assert weight.grad is not None
        state, (beta1, beta2) = self.state[weight], group["betas"]
        if not state:
            # The noise's part of exp_avg_sq is followed too, as a resumed run may change it.
            state["step"], state["noise"] = (torch.zeros((), dtype=torch.float64) for _ in "ab")
            state["exp_avg"], state["exp_avg_sq"] = (torch.zeros_like(weight) for _ in "ab")
        steps = float(state["step"].add_(1))
        noise = float(state["noise"].mul_(beta2).add_((1 - beta2) * self._variance))
        values, gradient, first, second = map(
            local_shard, (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"])
        )
        first.lerp_(gradient, 1 - beta1)
        second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        signal = (second - noise).clamp_(min=noise * _relative_error(beta2, steps))
        divisor = signal.div_(1 - beta2**steps).sqrt_().add_(group["eps"])
        values.mul_(1 - group["lr"] * group["weight_decay"])
        values.addcdiv_(first, divisor, value=-group["lr"] / (1 - beta1**steps))


def _relative_error(decay: float, steps: float) -> float:
    """A running mean of squared Gaussians errs by sqrt(2 x the sum of its squared weights)."""
    return math.sqrt(2 * (1 - decay) * (1 + decay**steps) / ((1 + decay) * (1 - decay**steps)))
