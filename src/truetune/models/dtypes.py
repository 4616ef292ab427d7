"""Lets frozen weights in half precision work beside trained layers, which are held in fp32."""

import torch
from peft.utils import ModulesToSaveWrapper
from torch import nn

from truetune.settings.groups import Precision

_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def upcast_frozen_weights(model: nn.Module, precision: Precision) -> None:
    """Converts those that neither peft nor autocast bridges. No value changes.

    peft casts an adapter's input, but not that of a layer which it trains in full. A CPU's autocast
    does not cast the weights of a norm layer, which may get fp32 from a trained layer before it.
    """
    modules = list(model.modules())
    if precision != "fp32":
        modules = [module for module in modules if isinstance(module, _NORMS)]
    elif not any(map(_is_trained_in_fp32, modules)):
        return
    for weight in (each for module in modules for each in module.parameters(recurse=False)):
        # bitsandbytes' own parameters may hold packed codes under these dtypes.
        if type(weight) is nn.Parameter and weight.dtype in (torch.float16, torch.bfloat16):
            weight.data = weight.data.float()


def _is_trained_in_fp32(module: nn.Module) -> bool:
    if not isinstance(module, ModulesToSaveWrapper):
        return False
    return any(each.dtype is torch.float32 for each in module.modules_to_save.parameters())
