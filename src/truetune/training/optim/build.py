"""The optimizer and its schedule, as Hugging Face's Trainer would build them."""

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


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> Optimizer:
    groups, rate = decay_groups(model, config.weight_decay), config.learning_rate
    if config.optimizer == "sgd":
        return torch.optim.SGD(groups, rate)
    if config.optimizer == "adafactor":
        return (_ShardedAdafactor if is_sharded(model) else Adafactor)(
            groups, rate, scale_parameter=False, relative_step=False
        )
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
            dtype = entry.properties.dtype
            if f"{name}/noise" in stored:  # Format 1's DP-AdamBC counted its steps in fp64.
                dtype = torch.float32
            if entry.size == weight.shape and not is_whole:
                empty = torch.zeros_like(weight)  # It is sharded as the weight is.
            else:
                empty = torch.zeros(entry.size, dtype=dtype, device=device)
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
