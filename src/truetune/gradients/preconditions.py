"""Refuses a model or a batch for which the bound could not hold, and switches off Hub kernels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truetune.backend.parameters import describe, is_sharded
from truetune.backend.versions import warn_if_torch_is_untested
from truetune.errors import PrivacyError

# These average gradients over ranks or run on threads of their own, before any could be clipped.
_PARALLEL = {"DataParallel", "DistributedDataParallel", "FSDPModule", "FullyShardedDataParallel"}


def check_model(model: nn.Module) -> None:
    warn_if_torch_is_untested()  # every way into the engine passes here, before any fallback
    if not isinstance(model, nn.Module):
        raise ValueError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    for name, module in model.named_modules():
        is_parallel = any(base.__name__ in _PARALLEL for base in type(module).__mro__)
        if is_parallel and not is_sharded(model):
            raise PrivacyError(
                f"{describe(name, module)} combines gradients across devices before they could be "
                "clipped. Pass the model itself, on one process."
            )
    weights = dict(model.named_parameters())
    for name, weight in weights.items():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} has no shape yet. Run the model once on made-up data first.")
        if weight.requires_grad and weight.dtype in (torch.float16, torch.bfloat16):
            raise PrivacyError(
                f"{name} is trained in {weight.dtype}, whose rounding breaks the clipping bound. "
                "Keep trainable weights in float32 and compute under torch.autocast."
            )
    if not any(weight.requires_grad for weight in weights.values()):
        raise ValueError("The model has no trainable parameter. Set requires_grad on some.")


def check_batch(batch: Mapping[str, Tensor]) -> None:
    if not isinstance(batch, Mapping) or not batch:
        raise ValueError("The batch must be a dict of tensors, with the examples on axis 0.")
    for name, value in batch.items():
        if not isinstance(value, Tensor) or value.ndim == 0:
            raise ValueError(
                f"batch[{name!r}] must be a tensor with the examples on axis 0. "
                "Let losses_of hold whatever is the same for all examples."
            )
    sizes = {name: len(tensor) for name, tensor in batch.items()}
    if len(set(sizes.values())) > 1:
        raise ValueError(
            f"The batch's tensors must have the same size on axis 0, but have {sizes}."
        )


def disable_hub_kernels(model: nn.Module) -> None:
    """Makes every transformers model within `model` run its own code from now on.

    By default, each `train()` or `eval()` on a GPU swaps layers for Hub kernels. Those need the
    network, and the trace cannot see inside them.
    """
    for module in model.modules():
        if hasattr(type(module), "reset_kernels") and module.use_kernels:
            _reset_kernels(module)


def _reset_kernels(model: Any) -> None:
    # transformers' reset would also drop a `forward` that the user has set on a layer.
    patches = {
        layer: vars(layer)["forward"]
        for layer in model.modules()
        if "forward" in vars(layer) and "_kernel_repo" not in vars(layer)
    }
    model.reset_kernels()
    for layer, forward in patches.items():
        layer.forward = forward
