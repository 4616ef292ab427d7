"""For the length of a pass, plain linear layers and their LoRA adapters run as `linear_step`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from truetune.gradients import internals
from truetune.gradients.linear_step import Operands, linear_step

Forwards = Mapping[tuple[str, str], Callable[..., Any]]

# By name, as the engine imports neither library. A subclass may compute anything, so none counts.
_LINEAR = "torch.nn.modules.linear", "Linear"
_TRANSPOSED = "transformers.pytorch_utils", "Conv1D"
_ADAPTED = "peft.tuners.lora.layer", "Linear"


def _kind(module: nn.Module) -> tuple[str, str]:
    return type(module).__module__, type(module).__qualname__


def has_its_class_forward(module: nn.Module) -> bool:
    """Or ours, which computes the same."""
    own = vars(module).get("forward")
    return own is None or getattr(own, "__func__", None) in (_linear, _adapted)


@contextmanager
def running_with(model: nn.Module, forwards: Forwards) -> Iterator[None]:
    """Must span the backward pass too, in which checkpointing runs layers again."""
    given = [
        (vars(module), MethodType(forward, module))
        for module in model.modules()
        if (forward := forwards.get(_kind(module)))
    ]
    try:
        for attributes, forward in given:
            attributes.setdefault("forward", forward)
        yield
    finally:
        for attributes, forward in given:
            if attributes.get("forward") is forward:
                del attributes["forward"]


def _linear(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and not kwargs and not internals.is_transforming():
        given = Operands(args[0], layer.weight, layer.bias)
        if (result := _stepped(given, 1.0, _kind(layer) == _TRANSPOSED)) is not None:
            return result
    return type(layer).forward(layer, *args, **kwargs)


def _adapted(layer: Any, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 1 and not kwargs and not internals.is_transforming()
    if is_usual and (name := _one_plain_adapter(layer)) is not None:
        base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
        given = Operands(args[0], base.weight, base.bias, None, down.weight, up.weight)
        how = layer.scaling[name], _kind(base) == _TRANSPOSED, layer.lora_dropout[name]
        if (result := _stepped(given, *how)) is not None:
            return result
    return type(layer).forward(layer, *args, **kwargs)


def _one_plain_adapter(layer: Any) -> str | None:
    """Its name, if nothing is lost by not calling the layer's parts."""
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1:
        return None
    if (name := names[0]) not in layer.lora_A or not isinstance(layer.scaling[name], int | float):
        return None
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if _kind(base) not in (_LINEAR, _TRANSPOSED) or not _kind(down) == _kind(up) == _LINEAR:
        return None
    if type(layer.lora_dropout[name]) not in (nn.Identity, nn.Dropout):
        return None
    for part in (base, down, up):
        if internals.has_hooks(part) or not has_its_class_forward(part):
            return None
    return name if down.bias is None and up.bias is None else None


def _stepped(
    given: Operands, scale: float, is_transposed: bool, dropout: nn.Module | None = None
) -> Tensor | None:
    """None for anything unusual, which the layer's own code then runs or refuses."""
    with internals.without_function_modes():
        if (dtype := _common_dtype(given, is_transposed)) is None:
            return None
    if dropout is not None and (dropped := dropout(given.rows)) is not given.rows:
        given = given._replace(dropped=dropped)
    with internals.without_function_modes():
        cast = (each if each is None or each.dtype == dtype else each.to(dtype) for each in given)
        return linear_step(Operands(*cast), scale, is_transposed)


def _common_dtype(given: Operands, is_transposed: bool) -> torch.dtype | None:
    """What the products are computed in, for operands that `linear_step` takes."""
    tensors = [each for each in given if each is not None]
    for each in tensors:
        if type(each) not in (Tensor, nn.Parameter) or each.layout is not torch.strided:
            return None
        if each.is_nested or not each.is_floating_point() or not each.numel():
            return None
    if given.rows.ndim < 2 or given.weight.ndim != 2:
        return None
    width, height = given.weight.shape if is_transposed else given.weight.shape[::-1]
    if given.rows.shape[-1] != width or not (given.bias is None or given.bias.shape == (height,)):
        return None
    dtypes, device = {each.dtype for each in tensors}, given.rows.device.type
    if device not in ("cpu", "cuda"):
        return None
    if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        return torch.get_autocast_dtype(device)
    return dtypes.pop() if len(dtypes) == 1 else None


LINEAR_LAYERS: Forwards = {_LINEAR: _linear, _TRANSPOSED: _linear, _ADAPTED: _adapted}
