"""Reads a model that transformers saved in bitsandbytes' 4 bits."""

import json
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from truetune.errors import InputError
from truetune.models.lazy_weights import LazyTensor, rows_of

_STATE = ".quant_state.bitsandbytes__"
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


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


def dequantised(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each packed weight and its tables become one unread fp32 weight."""
    weights = dict(weights)
    for key in [key for key in weights if _STATE in key]:
        name = key.partition(_STATE)[0]
        state = json.loads(bytes(weights.pop(key).tolist()))
        tables = {t: weights.pop(f"{name}.{t}") for t in _TABLES if f"{name}.{t}" in weights}
        like = torch.empty(state["shape"], dtype=torch.float32, device="meta")
        weight = LazyTensor(like, partial(_rows, weights[name], tables, state))
        weight.is_stored_as_nf4 = state["quant_type"] == "nf4" and state["blocksize"] == 64
        weights[name] = weight
    return weights


def _rows(packed: Tensor, tables: dict[str, Tensor], state: dict, rows: slice) -> Tensor:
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
