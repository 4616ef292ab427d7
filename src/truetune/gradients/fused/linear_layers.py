"""Decides which linear layers and LoRA adapters run as `linear_step`, and on which operands."""

from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.gradients.fused.forward_override import Overrides, is_unpatched, kind_of
from truetune.gradients.fused.linear import Operands, linear_step

_LINEAR = "torch.nn.modules.linear", "Linear"
_TRANSPOSED = "transformers.pytorch_utils", "Conv1D"
_ADAPTED = "peft.tuners.lora.layer", "Linear"


def _linear(layer: Any, rows: Tensor) -> Tensor | None:
    return _stepped(Operands(rows, layer.weight, layer.bias), 1.0, kind_of(layer) == _TRANSPOSED)


def _adapted(layer: Any, rows: Tensor) -> Tensor | None:
    if (name := _one_plain_adapter(layer)) is None:
        return None
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    given = Operands(rows, base.weight, base.bias, None, down.weight, up.weight)
    is_transposed = kind_of(base) == _TRANSPOSED
    return _stepped(given, layer.scaling[name], is_transposed, layer.lora_dropout[name])


def _one_plain_adapter(layer: Any) -> str | None:
    """Returns the adapter's name, if nothing is lost by not calling the layer's parts."""
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1:
        return None
    if (name := names[0]) not in layer.lora_A or not isinstance(layer.scaling[name], int | float):
        return None
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if kind_of(base) not in (_LINEAR, _TRANSPOSED) or not kind_of(down) == kind_of(up) == _LINEAR:
        return None
    dropout = layer.lora_dropout[name]
    if type(dropout) not in (nn.Identity, nn.Dropout) or getattr(dropout, "inplace", False):
        return None
    if not all(map(is_unpatched, (base, down, up, dropout))):
        return None
    return name if down.bias is None and up.bias is None else None


def _stepped(
    given: Operands, scale: float, is_transposed: bool, dropout: nn.Module | None = None
) -> Tensor | None:
    """Returns None for anything unusual, which the layer's own code then runs or refuses."""
    with torch_private.without_function_modes():
        if (dtype := _common_dtype(given, is_transposed)) is None:
            return None
    if dropout is not None and (dropped := dropout(given.rows)) is not given.rows:
        given = given._replace(dropped=dropped)
    with torch_private.without_function_modes():
        cast = (each if each is None or each.dtype == dtype else each.to(dtype) for each in given)
        return linear_step(Operands(*cast), scale, is_transposed)


def _common_dtype(given: Operands, is_transposed: bool) -> torch.dtype | None:
    """Returns what the products are computed in, for operands that `linear_step` takes."""
    if not type(F.linear) is type(torch.addmm) is BuiltinFunctionType:  # one has been replaced
        return None
    if given.down is not None and not given.down.requires_grad:  # its input need not be kept
        return None
    tensors = [each for each in given if each is not None]
    for each in tensors:
        if type(each) not in (Tensor, nn.Parameter) or each.layout is not torch.strided:
            return None
        if each.is_nested or not each.is_floating_point() or not each.numel():
            return None
    if given.rows is None or given.rows.ndim < 2 or given.weight.ndim != 2:
        return None
    width, height = given.weight.shape if is_transposed else given.weight.shape[::-1]
    if given.rows.shape[-1] != width or not (given.bias is None or given.bias.shape == (height,)):
        return None
    dtypes, device = {each.dtype for each in tensors}, given.rows.device.type
    if device not in ("cpu", "cuda"):
        return None
    if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        # Its cache makes one copy of a trained weight, however often that is used.
        is_cached = torch.is_autocast_cache_enabled() and given.weight.requires_grad
        return None if is_cached else torch.get_autocast_dtype(device)
    return dtypes.pop() if len(dtypes) == 1 else None


LINEAR_LAYERS: Overrides = {_LINEAR: _linear, _TRANSPOSED: _linear, _ADAPTED: _adapted}
