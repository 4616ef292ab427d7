"""The clipped sum of per-example gradients, one backward pass an example."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Clipped:
    losses: Tensor
    norms: Tensor
    method: str
    reason: str | None


def backward_clipped(
    model: nn.Module,
    losses_of: Callable[..., Tensor],
    batch: dict[str, Tensor],
    max_norm: float = 1.0,
) -> Clipped:
    """Add the sum of each example's gradient, clipped to `max_norm`, to every `.grad`."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    size = len(next(iter(batch.values())))
    losses, norms = torch.zeros(size), torch.zeros(size)
    for i in range(size):
        loss = losses_of(model, {k: v[i : i + 1] for k, v in batch.items()}).sum()
        grads = torch.autograd.grad(loss, parameters, materialize_grads=True)
        losses[i], norms[i] = loss.detach(), nn.utils.get_total_norm(grads)
        if norms[i].isfinite():
            for parameter, grad in zip(parameters, grads, strict=True):
                parameter.grad += grad * (max_norm / norms[i].clamp(min=max_norm))
    return Clipped(losses, norms, "loop", "the trace is not built yet")
