"""Runs the output layer and the loss as one step of autograd, at supervised positions alone.

The trace does not look inside, so the step sets its own taints: position t of example b depends on
that position's hidden state and label, and on nothing else of the batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.backend import torch_private
from truetune.backend.parameters import is_sharded
from truetune.backend.precision import at_least_fp32
from truetune.gradients.factored.forms import Streamed
from truetune.gradients.fixed_shapes import shapes_are_fixed
from truetune.gradients.fused.cpu_matmul import product
from truetune.gradients.fused.output_layer import OutputLayer
from truetune.gradients.tracing.deferred import Deferred, from_gradients
from truetune.gradients.tracing.dispatch_mode import running_trace
from truetune.gradients.tracing.taint import COMBINED, merge

_IGNORED = -100  # as in F.cross_entropy


def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None = None
) -> Tensor:
    """Returns [examples, positions]: the cross-entropy of the linear layer's logits, or 0."""
    trace = running_trace()
    with torch_private.without_function_modes():
        fuses = (
            trace is None
            or trace.is_single_example
            or trace.equal_runs_of((labels, hidden), (weight, bias))
        )
    if fuses:
        return _TokenLosses.apply(hidden, weight, bias, labels, cap, trace, torch.is_grad_enabled())
    return plain_token_losses(hidden, weight, bias, labels, cap)


def plain_token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, cap: float | None = None
) -> Tensor:
    """Computes the same in torch's own operators, which the trace can follow."""
    logits = at_least_fp32(F.linear(hidden, weight, bias))
    logits = (logits / cap).tanh() * cap if cap else logits
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(labels)


@contextmanager
def _unseen(device: torch.device) -> Iterator[None]:
    with (
        torch_private.without_function_modes(),
        torch_private.without_dispatch_modes(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *given: Any) -> Tensor:
        hidden, weight, bias, labels, cap, ctx.trace, is_training = given
        device = hidden.device
        casts = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if casts else weight.dtype
        trains_hidden, *of_layer = (is_training and wanted for wanted in ctx.needs_input_grad[:3])
        with _unseen(device):
            ctx.places = (labels != _IGNORED).nonzero(as_tuple=True)
            targets = labels[ctx.places]
            weight[:, 0].gather(0, targets)  # raises for a label beyond the vocabulary
            supervised = hidden[ctx.places].to(dtype)
            most_rows = labels.numel() if shapes_are_fixed() else None
            ctx.layer = OutputLayer(supervised, weight, bias, targets, cap, most_rows)
            each, ctx.grad_hidden = ctx.layer.losses(trains_hidden, any(of_layer))
            losses = each.new_zeros(labels.shape).index_put_(ctx.places, each)
            ctx.like, ctx.taint = (hidden.shape, hidden.dtype), None
            if ctx.trace is not None:
                ctx.trace.used_half_precision |= dtype in (torch.bfloat16, torch.float16)
                for operand in (each for each in given[:4] if each is not None):
                    ctx.taint = merge(ctx.taint, ctx.trace.taint_store.read(operand))
                ctx.trace.taint_store.assign(losses, ctx.taint)
        return losses

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), trace = gradients, ctx.trace
        with _unseen(gradient.device):
            scales = gradient[ctx.places][:, None]
            taint = merge(ctx.taint, trace.taint_store.read(gradient)) if trace else None
            keeps_apart = trace is not None and not trace.is_single_example and taint == ctx.taint
            of_layer = (_by_example if keeps_apart else _summed)(ctx, scales)
            found = [_of_hidden(ctx, scales), *of_layer]
            for each in found:
                if trace is not None and each is not None and not isinstance(each, Deferred):
                    trace.taint_store.assign(
                        each, taint if keeps_apart or trace.is_single_example else COMBINED
                    )
        del ctx.layer, ctx.grad_hidden  # the graph may outlive this pass
        return *found, None, None, None, None


def _of_hidden(ctx: Any, scales: Tensor) -> Tensor | None:
    if ctx.grad_hidden is None:
        return None
    shape, dtype = ctx.like
    zeros = torch.zeros(shape, dtype=dtype, device=scales.device)
    return zeros.index_put_(ctx.places, ctx.grad_hidden.mul_(scales).to(dtype))


def _summed(ctx: Any, scales: Tensor) -> tuple[Tensor | None, Tensor | None]:
    layer, (wants_weight, wants_bias) = ctx.layer, ctx.needs_input_grad[1:3]
    if not (wants_weight or wants_bias):
        return None, None
    of_weight = torch.empty_like(layer.weight) if wants_weight else None
    of_bias = torch.empty_like(layer.bias) if wants_bias else None
    for span, block in layer.gradients():
        block = (block * scales).to(layer.hidden.dtype)
        if of_weight is not None:
            of_weight[span] = product(block.T, layer.hidden)
        if of_bias is not None:
            of_bias[span] = block.sum(0)
    return of_weight, of_bias


def _by_example(ctx: Any, scales: Tensor) -> tuple[Tensor | None, Tensor | None]:
    layer, (wants_weight, wants_bias) = ctx.layer, ctx.needs_input_grad[1:3]
    examples, of_weight, of_bias = ctx.trace.examples, None, None
    owners = ctx.places[0] // (ctx.like[0][0] // examples)
    if wants_weight:
        if layer.recomputes and is_sharded(ctx.trace.model):  # FSDP2 is about to free them
            layer.weight = layer.weight.clone()
            layer.bias = None if layer.bias is None else layer.bias.clone()
        right = at_least_fp32(layer.hidden) * scales
        form = Streamed(
            layer.gradients, right, owners, examples, len(layer.weight), ctx.trace.kernels
        )
        of_weight = Deferred((form,), layer.weight.shape, layer.weight)
    if wants_bias:
        sums = layer.bias.new_zeros(examples, len(layer.bias))
        for span, block in layer.gradients():
            sums[:, span].index_add_(0, owners, block * scales)
        of_bias = from_gradients(sums)
    return of_weight, of_bias
