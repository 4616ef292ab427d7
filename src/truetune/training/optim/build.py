"""The optimizer and its schedule, as Hugging Face's Trainer would build them."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import distribute_tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler
from transformers.optimization import Adafactor, get_scheduler

from truetune.backend.parameters import is_sharded, trainable
from truetune.distributed.mesh import full_tensor, local_shard
from truetune.training.optim.dp_adam_bc import CorrectedAdamW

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


def build_optimizer(model: nn.Module, optimizer_config: OptimizerConfig) -> Optimizer:
    groups, rate = (
        decay_groups(model, optimizer_config.weight_decay),
        optimizer_config.learning_rate,
    )
    if optimizer_config.optimizer == "sgd":
        return torch.optim.SGD(groups, rate)
    if optimizer_config.optimizer == "adafactor":
        return (_ShardedAdafactor if is_sharded(model) else Adafactor)(
            groups, rate, scale_parameter=False, relative_step=False
        )
    if (noise := optimizer_config.known_noise) is not None:
        return CorrectedAdamW(
            groups, rate, optimizer_config.betas, optimizer_config.adam_epsilon, noise
        )
    fused = all(weight.device.type in ("cpu", "cuda") for weight in model.parameters())
    return torch.optim.AdamW(
        groups, rate, optimizer_config.betas, optimizer_config.adam_epsilon, fused=fused
    )


def build_schedule(
    optimizer: Optimizer, optimizer_config: OptimizerConfig, steps: int, taken: int = 0
) -> LRScheduler:
    # transformers' plain "constant" drops a warm-up without a word.
    name = (
        "constant_with_warmup"
        if optimizer_config.schedule == "constant"
        else optimizer_config.schedule
    )
    schedule = get_scheduler(name, optimizer, optimizer_config.warmup_steps, steps)
    assert isinstance(schedule, LambdaLR)  # a function of the step alone, so it stores nothing
    return LambdaLR(optimizer, schedule.lr_lambdas, last_epoch=taken - 1) if taken else schedule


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
