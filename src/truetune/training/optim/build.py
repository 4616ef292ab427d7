"""The optimizer and its schedule, as Hugging Face's Trainer would build them, and DP-AdamBC."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import distribute_tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers.optimization import Adafactor, get_scheduler

from truetune.backend.parameters import is_sharded, trainable
from truetune.distributed.mesh import full_tensor, local_shard
from truetune.training.checkpoint.checkpointer import Stateful

_NEVER_DECAYED = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")


@dataclass(frozen=True)
class OptimizerConfig:
    """How gradients become updates, with every default filled in."""

    optimizer: str  # "adamw", "sgd" or "adafactor"
    learning_rate: float
    schedule: str
    warmup_steps: int
    weight_decay: float
    betas: tuple[float, float]
    adam_epsilon: float
    max_grad_norm: float | None
    known_noise: float | None = None  # its deviation in a step's gradient, for AdamW to take out


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> Optimizer:
    groups, rate = decay_groups(model, config.weight_decay), config.learning_rate
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, rate)
    if config.optimizer == "adafactor":
        return (_ShardedAdafactor if is_sharded(model) else Adafactor)(
            groups, rate, scale_parameter=False, relative_step=False
        )
    if (noise := config.known_noise) is not None:
        return CorrectedAdamW(groups, rate, config.betas, config.adam_epsilon, noise)
    fused = all(weight.device.type in ("cpu", "cuda") for weight in model.parameters())
    return torch.optim.AdamW(groups, rate, config.betas, config.adam_epsilon, fused=fused)


def build_schedule(
    optimizer: Optimizer, config: OptimizerConfig, steps: int, taken: int = 0
) -> LRScheduler:
    # transformers' plain "constant" drops a warm-up without a word.
    name = "constant_with_warmup" if config.schedule == "constant" else config.schedule
    schedule = get_scheduler(name, optimizer, config.warmup_steps, steps)
    assert isinstance(schedule, LambdaLR)  # a function of the step alone, so it stores nothing
    return LambdaLR(optimizer, schedule.lr_lambdas, last_epoch=taken - 1) if taken else schedule


@dataclass(frozen=True)
class OptimizerState(Stateful):
    """Names an optimizer's state by its weights' names, so that it fits any number of ranks."""

    model: nn.Module
    optimizer: Optimizer

    def state_dict(self) -> dict[str, Tensor]:
        return {
            f"{name}/{slot}": torch.as_tensor(value)
            for name, weight in trainable(self.model).items()
            for slot, value in self.optimizer.state.get(weight, {}).items()
            if value is not None
        }

    def allocate(self, stored: Mapping[str, Any]) -> None:
        weights = trainable(self.model)
        for weight in weights.values():  # A script's optimizer may have gone past the checkpoint.
            self.optimizer.state.pop(weight, None)
        for key, entry in stored.items():
            name, slot = key.split("/")
            weight, device = weights[name], local_shard(weights[name]).device
            is_whole = slot in ("step", "noise") or isinstance(self.optimizer, Adafactor)
            if entry.size == weight.shape and not is_whole:
                empty = torch.zeros_like(weight)  # It is sharded as the weight is.
            else:
                empty = torch.zeros(entry.size, dtype=entry.properties.dtype, device=device)
            self.optimizer.state[weight][slot] = empty


class _ShardedAdafactor(Adafactor):
    """Adafactor needs a matrix's rows and columns whole, so weights are gathered one at a time.

    Its state is small, and every rank keeps all of it.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                gathered = full_tensor(weight).clone()
                gathered.grad = full_tensor(weight.grad)
                alone = Adafactor([group | {"params": [gathered]}])
                alone.state[gathered] = self.state[weight]
                alone.step()
                placed = weight.device_mesh, weight.placements
                ours = distribute_tensor(gathered, *placed, src_data_rank=None)
                local_shard(weight).copy_(local_shard(ours))


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, weight in trainable(model).items():
        owner = model.get_submodule(name.rpartition(".")[0])
        is_spared = isinstance(owner, nn.LayerNorm) or _NEVER_DECAYED.search(name.lower())
        (spared if is_spared else decayed).append(weight)
    groups = ((decayed, weight_decay), (spared, 0.0))
    return [{"params": weights, "weight_decay": decay} for weights, decay in groups if weights]


class CorrectedAdamW(Optimizer):
    """DP-AdamBC takes the known variance of the noise out of AdamW's second moment, v.

    With noise in it, v is nearly the same for every coordinate, and Adam acts as SGD with momentum
    (Tang, Shpilevskiy and Lécuyer, 2024).

    This divides by sqrt(max(v - the noise's variance, the standard error of v)).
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
