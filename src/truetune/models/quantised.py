"""Holds frozen weights in bitsandbytes' NF4, and reads models that were saved in 4 bits.

A weight is held as one uint8 tensor with a row for each block of 64 values: 32 bytes of codes,
then the block's fp32 scale. So codes and scales are sharded together, and each rank can quantise
its own blocks.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from truetune.backend import torch_private
from truetune.backend.architectures import is_among_experts
from truetune.errors import InputError
from truetune.models.lazy_weights import LazyTensor, rows_of

_BLOCK, _CODE_BYTES, _SCALE_BYTES = 64, 32, 4
_DEQUANTISE, _STORED = "_truetune_dequantise", "_truetune_stored_as_nf4"
# A saved model has these entries beside each packed weight.
_QUANT_STATE = ".quant_state.bitsandbytes__"
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def bitsandbytes() -> ModuleType:
    try:
        from bitsandbytes import functional
    except ImportError as error:
        raise InputError("4-bit weights need bitsandbytes: pip install bitsandbytes") from error
    return functional


def mark_stored_layers(model: nn.Module) -> None:
    """Records which layers' files hold NF4, while their weights are still lazy."""
    for module in model.modules():
        if any(getattr(w, "is_stored_as_nf4", False) for w in module.parameters(recurse=False)):
            vars(module)[_STORED] = True


def quantisable(model: Any) -> Iterator[tuple[nn.Module, str]]:
    """As in transformers, the output layer, tied weights and those kept in fp32 are left out.

    So are the layers that a model which is stored as NF4 keeps in higher precision.
    """
    is_stored = any(_STORED in vars(module) for module in model.modules())
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    spared = {"original_module", "modules_to_save", "lm_head"}  # A private head is frozen too.
    spared |= set(getattr(model, "_keep_in_fp32_modules", None) or ())
    output_layer = model.get_output_embeddings()
    for path, module in list(model.named_modules()):
        if is_stored and _STORED not in vars(module):
            continue
        parts = path.split(".")
        for name, weight in list(module.named_parameters(recurse=False)):
            is_linear = isinstance(module, nn.Linear | Conv1D) and name == "weight"
            is_experts = weight.ndim == 3 and is_among_experts(path)
            is_free = (
                not weight.requires_grad and uses[id(weight)] == 1 and module is not output_layer
            )
            if (is_linear or is_experts) and is_free and spared.isdisjoint(parts):
                yield module, name


def quantise(model: nn.Module, device: torch.device | None = None) -> None:
    """Nothing is read yet: each weight becomes a lazy tensor of blocks, which `device` makes."""
    bitsandbytes()
    for module, name in quantisable(model):
        weight = getattr(module, name)
        stand_in = nn.Parameter(torch.empty(0), requires_grad=False)  # torch writes to it.
        setattr(module, name, stand_in)
        parametrize.register_parametrization(module, name, _Nf4(weight.shape), unsafe=True)
        stored: Any = module.parametrizations
        stored[name].original = nn.Parameter(_blocks_of(weight, device), requires_grad=False)
    for wrapper in model.modules():
        if isinstance(wrapper, ParamWrapper) and parametrize.is_parametrized(
            wrapper.get_base_layer(), wrapper.parameter_name
        ):
            # peft 0.22 fails to take its own step off again, and would add the adapter once more
            # with every forward pass.
            vars(wrapper)["_remove_parametrizations"] = partial(_keep_only_nf4, wrapper)


def _keep_only_nf4(wrapper: Any) -> None:
    del wrapper.get_base_layer().parametrizations[wrapper.parameter_name][1:]


def round_as_quantised(model: nn.Module, device: torch.device | None = None) -> None:
    """Gives plain weights the values that they had in 4 bits."""
    for module, name in quantisable(model):
        weight = getattr(module, name)
        weight.data = _Nf4(weight.shape)(rows_of(_blocks_of(weight, device))).clone()


def count_weights(model: nn.Module) -> tuple[int, int]:
    """Counts the model's values, and those of them that are held in 4 bits."""
    quantised = sum(each.shape.numel() for each in model.modules() if isinstance(each, _Nf4))
    plain = sum(weight.numel() for weight in model.parameters() if weight.is_floating_point())
    return plain + quantised, quantised


def _blocks_of(weight: Tensor, device: torch.device | None) -> LazyTensor:
    count, width = -(-weight.numel() // _BLOCK), weight.shape[1:].numel()

    def read(rows: slice) -> Tensor:
        first, end, _ = rows.indices(count)
        if first >= end:
            return torch.empty(0, _CODE_BYTES + _SCALE_BYTES, dtype=torch.uint8)
        start, stop = first * _BLOCK, end * _BLOCK
        values = rows_of(weight, slice(start // width, -(-stop // width))).flatten()
        values = values[start % width :][: stop - start].to(device).float()
        values = F.pad(values, (0, stop - start - len(values))).view(-1, _BLOCK)
        codes, state = bitsandbytes().quantize_4bit(values, blocksize=_BLOCK, quant_type="nf4")
        scales = state.absmax.view(torch.uint8).view(-1, _SCALE_BYTES)
        return torch.cat([codes.view(-1, _CODE_BYTES), scales], 1).cpu()

    like = torch.empty(count, _CODE_BYTES + _SCALE_BYTES, dtype=torch.uint8, device="meta")
    return LazyTensor(like, read)


class _Nf4(nn.Module):
    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, blocks: Tensor) -> Tensor:
        device = blocks.device.type
        casts = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if casts else torch.float32
        values = _dequantised(blocks, dtype)
        with torch_private.without_function_modes():  # A recorder would see a read of the values.
            setattr(values.untyped_storage(), _DEQUANTISE, lambda: _dequantised(blocks, dtype))
        return values.flatten()[: self.shape.numel()].view(self.shape)


def _dequantised(blocks: Tensor, dtype: torch.dtype) -> Tensor:
    codes = blocks[:, :_CODE_BYTES].reshape(-1, 1)
    scales = blocks[:, _CODE_BYTES:].flatten().clone().view(torch.float32)
    shape = torch.Size((len(blocks), _BLOCK))  # The AVX-512 kernel is wrong for other widths.
    state = bitsandbytes().QuantState(
        scales, shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype
    )
    return bitsandbytes().dequantize_4bit(codes, state)


def dequantising_again() -> AbstractContextManager[None]:
    """Makes autograd dequantise weights again for the backward pass, and not keep them in full."""

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        with torch_private.without_function_modes():  # The tracer would see a read of data.
            dequantise = getattr(tensor.untyped_storage(), _DEQUANTISE, None)
        if dequantise is None:
            return tensor.detach().detach
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: dequantise().as_strided(*view)

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack())


def stored_4bit_type(config: PreTrainedConfig, name: str) -> str | None:
    """Gives "nf4" or "fp4", or None for plain weights. Refuses any other quantisation."""
    if not (stored := getattr(config, "quantization_config", None)):
        return None
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    if stored.get("load_in_4bit") or stored.get("_load_in_4bit"):
        return str(stored.get("bnb_4bit_quant_type", "fp4"))
    method = "8 bits" if stored.get("load_in_8bit") else stored.get("quant_method", "another way")
    raise InputError(
        f"{name} is quantised ({method}), and only bitsandbytes' 4 bits can be read. Give the "
        "model in full precision, and add --load_in_4bit to train it in little memory."
    )


def dequantised_state_dict(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each packed weight and its tables become one lazy fp32 weight."""
    weights = dict(weights)
    for key in [key for key in weights if _QUANT_STATE in key]:
        name = key.partition(_QUANT_STATE)[0]
        state = json.loads(bytes(weights.pop(key).tolist()))
        tables = {t: weights.pop(f"{name}.{t}") for t in _TABLES if f"{name}.{t}" in weights}
        like = torch.empty(state["shape"], dtype=torch.float32, device="meta")
        weight = LazyTensor(like, partial(_dequantised_rows, weights[name], tables, state))
        weight.is_stored_as_nf4 = state["quant_type"] == "nf4" and state["blocksize"] == 64
        weights[name] = weight
    return weights


def _dequantised_rows(
    packed: Tensor, tables: dict[str, Tensor], state: dict, rows: slice
) -> Tensor:
    """bitsandbytes' own CPU kernel is wrong for rows that are no whole number of blocks."""
    shape, scales = torch.Size(state["shape"]), tables["absmax"]
    if "nested_absmax" in tables:  # The scales are quantised too.
        outer = tables["nested_absmax"].repeat_interleave(state["nested_blocksize"])
        scales = tables["nested_quant_map"][scales.int()] * outer[: len(scales)]
        scales = scales + state["nested_offset"]
    pairs = rows_of(packed).flatten().view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: shape.numel()]
    each = scales.float().repeat_interleave(state["blocksize"])[: shape.numel()]
    return (tables["quant_map"].float()[codes.int()] * each).view(shape)[rows].clone()
