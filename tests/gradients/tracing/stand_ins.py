"""CPU kernels for the operators that only a GPU has, so that their rules meet real numbers.

The schemas and derivative formulas are torch's, and attention's outputs are laid out by torch's
meta functions. The arithmetic is ours, as is the code that chooses and calls these operators.
"""

from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

from truetune.gradients.tracing.op_call import Call, op_info

aten = torch.ops.aten
ATTENTION_OPERATORS = {
    kind: f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")
}
_ALIGNMENT = 8


def _aligned(tensor):
    missing = -tensor.shape[-1] % _ALIGNMENT
    return F.pad(tensor, (0, missing)) if missing else tensor


def _additive(mask, query):
    is_boolean = mask is not None and mask.dtype is torch.bool
    return torch.where(mask, 0.0, query.new_full((), -torch.inf)) if is_boolean else mask


def _flash(query, key, value, mask=None, rate=0.0, is_causal=False, scale=None, enable_gqa=False):
    assert mask is None
    width = query.shape[-1]
    padded = map(_aligned, (query, key, value))
    scale = scale or width**-0.5
    result = aten._scaled_dot_product_flash_attention(*padded, rate, is_causal, scale=scale)
    return result[0][..., :width]


def _efficient(
    query, key, value, mask=None, rate=0.0, is_causal=False, scale=None, enable_gqa=False
):
    if enable_gqa:  # this kernel has no grouped heads
        math = aten._scaled_dot_product_attention_math
        mask = _additive(mask, query)
        return math(query, key, value, mask, rate, is_causal, scale=scale, enable_gqa=True)[0]
    if mask is not None:
        mask = _aligned(_additive(mask, query))[..., : mask.shape[-1]]
        mask = mask.expand(*query.shape[:3], key.shape[2])
    operator = aten._scaled_dot_product_efficient_attention
    return operator(query, key, value, mask, True, rate, is_causal, scale=scale)[0]


def _cudnn(query, key, value, mask=None, rate=0.0, is_causal=False, scale=None, enable_gqa=False):
    operator, mask = aten._scaled_dot_product_cudnn_attention, _additive(mask, query)
    return operator(query, key, value, mask, True, rate, is_causal, scale=scale)[0]


# What `scaled_dot_product_attention` does on a GPU, once it has chosen a back end.
ATTENTION = {"flash": _flash, "efficient": _efficient, "cudnn": _cudnn}


def _laid_out(call, values):
    """`values`, one for each tensor that the meta function returns, with the strides it gives."""

    def on_meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def filled(like):
        dtype = like.dtype if like.is_floating_point() else torch.long
        tensor = torch.empty_strided(like.shape, like.stride(), dtype=dtype)
        return tensor.copy_(next(remaining)) if like.numel() else tensor

    remaining = iter(values)
    layouts = call.op(*tree_map_only(torch.Tensor, on_meta, call.args), **call.kwargs)
    return tree_map_only(torch.Tensor, filled, layouts)


def _attention_parts(call, seed):
    """Operands with a key head for each query head, their scores, and dropout's factors."""
    query, groups = call["query"].float(), call["query"].shape[1] // call["key"].shape[1]
    key, value = (call[name].float().repeat_interleave(groups, 1) for name in ("key", "value"))
    scale = call["scale"] or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale
    if call.get("attn_bias") is not None:
        scores = scores + call["attn_bias"]
    if call["is_causal"]:
        scores = scores + torch.full(scores.shape[2:], -torch.inf).triu(1)
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed)))
    kept = (draws >= call["dropout_p"]) / (1 - call["dropout_p"])
    return query * scale, key * scale, value, scores, kept


def _attention(op, *args, **kwargs):
    call = Call(op, args, kwargs)
    seed = torch.randint(1 << 30, ()) if call["dropout_p"] else torch.tensor(0)
    _, _, value, scores, kept = _attention_parts(call, seed)
    logsumexp = scores.logsumexp(-1, keepdim=True)
    result = ((scores - logsumexp).exp() * kept) @ value
    if "efficient" in op.name():
        logsumexp = F.pad(logsumexp[..., 0], (0, -scores.shape[2] % 32))
    elif "flash" in op.name():
        logsumexp = logsumexp[..., 0]
    return _laid_out(call, [result, logsumexp, seed, seed])


def _attention_backward(op, *args, **kwargs):
    call, gradient = Call(op, args, kwargs), args[0].float()
    query, key, value, scores, kept = _attention_parts(call, call["philox_seed"].flatten()[0])
    weights = (scores - call["logsumexp"].flatten(2)[..., : scores.shape[2], None]).exp()
    baseline = (gradient * call["out"]).sum(-1, keepdim=True)
    of_scores = weights * (gradient @ value.mT * kept - baseline)
    of_key, of_value = (
        each.unflatten(1, (call["key"].shape[1], -1)).sum(2)
        for each in (of_scores.mT @ query, (weights * kept).mT @ gradient)
    )
    return _laid_out(call, [of_scores @ key, of_key, of_value, of_scores])


def _rms_norm(values, shape, weight, eps):
    squares = values.float().square().mean(list(range(-len(shape), 0)), keepdim=True)
    scale = (squares + (eps or torch.finfo().eps)).rsqrt()
    return (values * scale * (1 if weight is None else weight)).to(values.dtype), scale


def _cudnn_batch_norm(values, *arguments):
    return *aten.native_batch_norm(values, *arguments), values.new_empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(values, gradient, *arguments):
    *statistics, eps, _ = arguments
    return aten.native_batch_norm_backward(gradient, values, *statistics, True, eps, [True] * 3)


def _lstm_cell(of_input, of_hidden, cell, input_bias=0, hidden_bias=0):
    keep, forget, new, show = (of_input + of_hidden + input_bias + hidden_bias).chunk(4, 1)
    keep, forget, new, show = keep.sigmoid(), forget.sigmoid(), new.tanh(), show.sigmoid()
    cell = forget * cell + keep * new
    return show * cell.tanh(), cell, torch.cat([keep, forget, new, show], 1)


def _lstm_cell_backward(of_hidden, of_cell, old_cell, cell, gates, has_bias):
    keep, forget, new, show = gates.chunk(4, 1)
    of_hidden, of_cell = (0 if each is None else each for each in (of_hidden, of_cell))
    of_cell = of_cell + of_hidden * show * (1 - cell.tanh() ** 2)
    of_gates = [
        aten.sigmoid_backward(of_cell * new, keep),
        aten.sigmoid_backward(of_cell * old_cell, forget),
        aten.tanh_backward(of_cell * keep, new),
        aten.sigmoid_backward(of_hidden * cell.tanh(), show),
    ]
    of_gates = torch.cat(of_gates, 1)
    return of_gates, of_cell * forget, of_gates.sum(0) if has_bias else None


def _gru_cell(of_input, of_hidden, hidden, input_bias=0, hidden_bias=0):
    given, recalled = (of_input + input_bias).chunk(3, 1), (of_hidden + hidden_bias).chunk(3, 1)
    reset, keep = (given[0] + recalled[0]).sigmoid(), (given[1] + recalled[1]).sigmoid()
    new = (given[2] + reset * recalled[2]).tanh()
    return new + keep * (hidden - new), torch.cat([reset, keep, new, hidden, recalled[2]], 1)


def _gru_cell_backward(gradient, workspace, has_bias):
    reset, keep, new, hidden, recalled = workspace.chunk(5, 1)
    of_new = aten.tanh_backward(gradient * (1 - keep), new)
    of_reset = aten.sigmoid_backward(of_new * recalled, reset)
    of_keep = aten.sigmoid_backward(gradient * (hidden - new), keep)
    gates = [torch.cat([of_reset, of_keep, last], 1) for last in (of_new, of_new * reset)]
    return *gates, gradient * keep, *(each.sum(0) if has_bias else None for each in gates)


def _kernels():
    for name in ATTENTION_OPERATORS.values():
        for each, kernel in ((name, _attention), (f"{name}_backward", _attention_backward)):
            yield each, partial(kernel, getattr(aten, each).default)
    yield from {
        "_fused_rms_norm": _rms_norm,
        "_fused_rms_norm_backward": torch._decomp.decompositions._fused_rms_norm_backward,
        "cudnn_batch_norm": _cudnn_batch_norm,
        "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
        "cudnn_grid_sampler": lambda images, grid: aten.grid_sampler_2d(images, grid, 0, 0, True),
        "cudnn_grid_sampler_backward": lambda images, grid, gradient: aten.grid_sampler_2d_backward(
            gradient, images, grid, 0, 0, True, [True, True]
        ),
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
        "_thnn_fused_gru_cell": _gru_cell,
        "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    }.items()


def _fused_dropout(values, rate, train):
    return aten.native_dropout(values, rate, True)[0] if train and rate else values


def _batch_norm_by_cudnn(values, weight, bias, mean, variance, training, momentum, eps, enabled):
    operator = aten.native_batch_norm if weight is None else aten.cudnn_batch_norm
    return operator(values, weight, bias, mean, variance, training, momentum, eps)[0]


@contextmanager
def cuda_kernels(attention=None):
    """In here CUDA's operators take CPU tensors. Given an `attention`, torch.nn calls them too."""
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            for name, kernel in _kernels():
                library.impl(name, kernel, "CPU")
            if attention is not None:
                library.impl("scaled_dot_product_attention", ATTENTION[attention], "AutogradCPU")
                library.impl("dropout", _fused_dropout, "AutogradCPU")
                library.impl("batch_norm", _batch_norm_by_cudnn, "AutogradCPU")
            op_info.cache_clear()  # it knows which operators have a kernel
            yield
    finally:
        op_info.cache_clear()
