"""Holds in half precision the weights that autocast would round before every use anyway.

That halves their memory and their gathers, and leaves autograd no rounded copy to keep.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from truetune.backend.architectures import is_among_experts
from truetune.models.lazy_weights import holders_of_weights
from truetune.settings.groups import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MULTIPLYING = (nn.Linear, Conv1D, nn.Conv1d, nn.Conv2d, nn.Conv3d)
# peft saves the first, and transformers computes with the others in fp32.
_SPARED = frozenset({"modules_to_save", "original_module", "router", "gate"})


def multiplied_weights(model: nn.Module) -> Iterator[tuple[Tensor, list[tuple[nn.Module, str]]]]:
    """Yields each fp32 weight that only enters products, with the modules that hold it."""
    paths = {module: path for path, module in model.named_modules()}
    spared = _SPARED.union(*(getattr(m, "_keep_in_fp32_modules", None) or () for m in paths))

    def is_multiplied(weight: Tensor, module: nn.Module, name: str) -> bool:
        is_experts = weight.ndim == 3 and is_among_experts(paths[module])
        is_experts &= (
            "base_layer" not in paths[module]
        )  # peft adds an adapter to the weight itself.
        is_product = is_experts or (isinstance(module, _MULTIPLYING) and name == "weight")
        return is_product and spared.isdisjoint(paths[module].split("."))

    for weight, holders in holders_of_weights(model).items():
        if weight.dtype is torch.float32 and all(is_multiplied(weight, *at) for at in holders):
            yield weight, holders


def round_frozen_weights(model: nn.Module, precision: Precision) -> None:
    """The model must then run under autocast, and these weights must not be saved."""
    for weight, holders in multiplied_weights(model) if precision != "fp32" else ():
        if not weight.requires_grad:
            rounded = nn.Parameter(weight.detach().to(DTYPES[precision]), requires_grad=False)
            for module, name in holders:
                setattr(module, name, rounded)
