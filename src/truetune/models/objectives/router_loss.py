"""The loss that keeps a mixture's experts evenly used, computed for each example.

transformers takes it over the whole batch. That would let examples influence one another, and make
the update depend on the micro-batch size. On a batch of one example, the two agree.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from truetune.errors import InputError


def is_among_experts(path: str) -> bool:
    """Takes a module's or a weight's path. transformers uses this name in every mixture."""
    return "experts" in path.split(".")


def balancing_weight(model: Any, asked: float | None) -> float:
    """Returns the loss's weight, and tells the model not to compute the loss itself."""
    config = model.config.get_text_config()
    is_on = getattr(config, "output_router_logits", False)
    weight = getattr(config, "router_aux_loss_coef", 0.0) * is_on if asked is None else asked
    if is_on:
        config.output_router_logits = False
    known = ("output_router_logits", "num_experts_per_tok")
    if weight and (config.is_encoder_decoder or not all(hasattr(config, key) for key in known)):
        raise InputError(
            f"{type(model).__name__} has no balancing loss that truetune can compute for each "
            "example. Pass --router_aux_loss_coef 0."
        )
    return float(weight)


@contextmanager
def router_logits_of(model: Any) -> Iterator[list[Tensor]]:
    """Asks the inner model for them, so that the outer one computes no loss from them."""
    found: list[Tensor] = []

    def ask(_: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"output_router_logits": True}

    with (
        model.base_model.register_forward_pre_hook(ask, with_kwargs=True),
        model.base_model.register_forward_hook(lambda *call: found.extend(call[2].router_logits)),
    ):
        yield found


def balancing_losses(router_logits: Sequence[Tensor], mask: Tensor, top_k: int) -> Tensor:
    """[examples]: the experts' shares of tokens times their mean probabilities, summed, scaled."""
    logits = torch.stack([layer.view(*mask.shape, -1) for layer in router_logits], 1)
    probabilities = logits.float().softmax(-1)  # [examples, layers, positions, experts]
    experts = torch.arange(probabilities.shape[-1], device=probabilities.device)
    chosen = (probabilities.topk(top_k).indices[..., None] == experts).sum(-2)
    shares = (mask / mask.sum(1, keepdim=True) / len(router_logits))[:, None, :, None]
    token_shares = (chosen * shares).sum((1, 2))
    return len(experts) * (token_shares * (probabilities * shares).sum((1, 2))).sum(1)
