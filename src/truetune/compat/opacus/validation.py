"""Checks what `make_private` needs of a model, and converts a model that lacks it."""

import copy
import math
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truetune.backend import torch_private
from truetune.backend.parameters import describe, is_sharded
from truetune.compat.opacus.distributed import fsdp_units, without_ddp
from truetune.errors import PrivacyError
from truetune.gradients.preconditions import check_model

_HALF = (torch.float16, torch.bfloat16)
_MOST_GROUPS = 32


def validate(module: nn.Module) -> None:
    """Refuses what shows before any data is seen. The rest is found as the model runs."""
    model = without_ddp(module)
    is_prepared = not _trains_in_half(model) and (is_sharded(model) or not fsdp_units(model))
    if is_prepared:  # `make_private` sees to both, and then checks again.
        check_model(model)
    for name, part in model.named_modules():
        if isinstance(part, nn.modules.batchnorm._BatchNorm) and part.training:
            raise PrivacyError(
                f"{describe(name, part)} mixes the examples of a batch, so no epsilon would hold. "
                "Use GroupNorm, as PrivacyEngine.get_compatible_module(model) does, or freeze it "
                "in eval mode."
            )


def without_batch_statistics(module: nn.Module) -> nn.Module:
    """Gives a copy with GroupNorm for each BatchNorm, and InstanceNorms that keep no statistics."""
    return _replaced(copy.deepcopy(module))


def _replaced(module: Any) -> nn.Module:
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        like = [*module.parameters(), *module.buffers(), torch.empty(0)][0]
        groups = math.gcd(_MOST_GROUPS, module.num_features)
        norm = nn.GroupNorm(groups, module.num_features, affine=module.affine, device=like.device)
        return norm.to(like.dtype).train(module.training)
    if isinstance(module, nn.modules.instancenorm._InstanceNorm):
        module.track_running_stats = False
        module.running_mean = module.running_var = module.num_batches_tracked = None
    for name, child in module.named_children():
        setattr(module, name, _replaced(child))
    return module


def upcast(model: nn.Module, optimizer: Optimizer) -> None:
    """Trained weights are held in fp32, where a small noisy update is not rounded away."""
    if not _trains_in_half(model):
        return
    warnings.warn(
        "The model was in half precision, and has been converted to float32 for private training.",
        stacklevel=3,
    )
    model.float()
    optimizer.load_state_dict(optimizer.state_dict())  # This gives its state the weights' dtype.
    model.register_forward_pre_hook(_with_fp32_inputs, with_kwargs=True)


def _trains_in_half(model: nn.Module) -> bool:
    return any(weight.requires_grad and weight.dtype in _HALF for weight in model.parameters())


def _with_fp32_inputs(model: nn.Module, args: Any, kwargs: Any) -> Any:
    def upcast(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in _HALF else tensor

    return torch_private.tree_map_only(Tensor, upcast, (args, kwargs))
