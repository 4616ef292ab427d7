"""Rewrites functions that run as one opaque kernel in operators that the trace can follow."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.gradients.class_weights import arguments_by_name

Function = Callable[..., Any]


def _step_by_step(func: Function, *args: Any, **kwargs: Any) -> Any:
    """Without oneDNN and cuDNN, torch runs a recurrent layer as matrix products."""
    backends: list[Any] = [torch.backends.mkldnn, torch.backends.cudnn]
    before = [backend.enabled for backend in backends]
    try:
        for backend in backends:
            backend.enabled = False
        return func(*args, **kwargs)
    finally:
        for backend, enabled in zip(backends, before, strict=True):
            backend.enabled = enabled


def _dense_embedding(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    return func(*args[:6], **kwargs | {"sparse": False})


def _embedding_bag(func: Function, *args: Any, **kwargs: Any) -> Tensor:
    given = arguments_by_name(func, args, kwargs)
    ids, weight, padding = given["input"], given["weight"], given["padding_idx"]
    special = given["offsets"] is not None or given["max_norm"] or given["scale_grad_by_freq"]
    if special or ids.ndim != 2 or ids.is_floating_point() or not ids.shape[1]:
        return func(*args, **kwargs)
    vectors = F.embedding(ids, weight)  # [bags, length, width]
    if given["per_sample_weights"] is not None:
        vectors = vectors * given["per_sample_weights"][..., None]
    counted = (ids != (-1 if padding is None else padding % len(weight)))[..., None]
    if given["mode"] == "max":
        largest = vectors.masked_fill(~counted, -torch.inf).max(1).values
        return torch.where(counted.any(1), largest, 0)
    total = torch.where(counted, vectors, 0).sum(1)
    return total if given["mode"] == "sum" else total / counted.sum(1).clamp(min=1)


def _masked_select(func: Function, input: Tensor, mask: Tensor, **kwargs: Any) -> Tensor:
    if kwargs:
        return func(input, mask, **kwargs)
    values, mask = torch.broadcast_tensors(input, mask)
    return values[mask]


def _bilinear(
    func: Function, input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None
) -> Tensor:
    halfway = F.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    output = (halfway * input1.unsqueeze(-2)).sum(-1)
    return output if bias is None else output + bias


def _pad(
    func: Function, input: Tensor, pad: Any, mode: str = "constant", value: float | None = None
) -> Tensor:
    """Torch pads circularly by reading a tensor that it has only half written."""
    pairs = list(zip(range(-1, -1 - len(pad), -1), pad[::2], pad[1::2], strict=False))
    is_wrap = mode == "circular" and not value and len(pad) == 2 * len(pairs) < 2 * input.ndim
    if not is_wrap or not all(0 <= n <= input.shape[axis] for axis, *both in pairs for n in both):
        return func(input, pad, mode, value)
    for axis, before, after in pairs:
        end = input.narrow(axis, input.shape[axis] - before, before)
        input = torch.cat([end, input, input.narrow(axis, 0, after)], axis)
    return input


DECOMPOSITIONS: dict[Function, Function] = {
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), _step_by_step),
    **dict.fromkeys((torch.masked_select, Tensor.masked_select), _masked_select),
    torch.bilinear: _bilinear,
    F.pad: _pad,
    F.embedding: _dense_embedding,
    F.embedding_bag: _embedding_bag,
}
