"""Defers the gradients of the weights of convolutions and norm layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truetune.backend.precision import at_least_fp32
from truetune.gradients.factored.forms import Dense
from truetune.gradients.tracing.deferred import Deferred, by_example, check_fits, from_gradients
from truetune.gradients.tracing.grad_rules.registry import GradContext, grad_rule
from truetune.gradients.tracing.op_call import Call


@grad_rule("convolution_backward")
def convolution_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    wanted = call["output_mask"]
    owners = context.owners(call, grad_output=0, input=0)
    if owners is None or not any(wanted[1:]):
        return None
    check_fits(context.examples, call["weight"])
    (gradients,) = context.grouped(owners, call["grad_output"])
    pairs = zip(gradients, by_example(call["input"], owners, context.examples), strict=True)
    mask = [False, *wanted[1:]]
    each = [call.run(grad_output=ours, input=inputs, output_mask=mask) for ours, inputs in pairs]
    weight, bias = (
        from_gradients(torch.stack([result[k] for result in each])) if wanted[k] else None
        for k in (1, 2)
    )
    return _input_gradient(call), weight, bias


def _input_gradient(call: Call) -> Tensor | None:
    first, *others = call["output_mask"]
    return call.run(output_mask=[True] + [False] * len(others))[0] if first else None


def _norm_gradients(
    call: Call, context: GradContext, over: set[int], normalised: Callable[[], Tensor]
) -> tuple[Any, ...] | None:
    """Serves a layer that ends in `normalised * weight + bias`, broadcast `over` these axes."""
    gradient, wanted = call["grad_out"], call["output_mask"]
    axis = context.axis_of(gradient, call["input"])
    if axis is None or axis not in over or not any(wanted[1:]):
        return None
    owners = context.owners(call, grad_out=axis, input=axis, mean=axis, rstd=axis)
    if owners is None:
        return None
    shape = [size for k, size in enumerate(gradient.shape) if k not in over]
    like = gradient if call["weight"] is None else call["weight"]

    def summed(values: Tensor) -> Deferred:
        gradients = context.summed(owners, values, axis, over).reshape(context.examples, *shape)
        return Deferred((Dense(gradients),), shape, like)

    weight = summed(normalised().mul_(gradient)) if wanted[1] else None
    bias = [summed(gradient) if is_wanted else None for is_wanted in wanted[2:]]
    return _input_gradient(call), weight, *bias


@grad_rule("native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    values, mean = call["input"], call.get("mean")
    over = set(range(values.ndim - len(call["normalized_shape"])))

    def normalised() -> Tensor:
        return (at_least_fp32(values) - (0 if mean is None else mean)).mul_(call["rstd"])

    return _norm_gradients(call, context, over, normalised)


@grad_rule("native_group_norm_backward")
def group_norm_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    values = call["input"]

    def normalised() -> Tensor:
        groups = at_least_fp32(values).reshape(call["N"], call["group"], -1)
        return (groups - call["mean"][..., None]).mul_(call["rstd"][..., None]).view(values.shape)

    return _norm_gradients(call, context, set(range(values.ndim)) - {1}, normalised)


@grad_rule("native_batch_norm_backward")
def frozen_batch_norm_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    values = call["input"]
    channels = (-1, *[1] * (values.ndim - 2))

    def normalised() -> Tensor:
        scale = (at_least_fp32(call["running_var"]) + call["eps"]).rsqrt().view(channels)
        return (at_least_fp32(values) - call["running_mean"].view(channels)).mul_(scale)

    over = set(range(values.ndim)) - {1}
    return None if call["train"] else _norm_gradients(call, context, over, normalised)


@grad_rule("_thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def recurrent_bias_gradient(call: Call, context: GradContext) -> tuple[Any, ...] | None:
    """The outputs are the gates' gradients, the state's, and then each of the first, summed."""
    owners = context.owners(call, grad_hy=0, grad_cy=0, cx=0, cy=0, workspace=0)
    if owners is None or not call["has_bias"]:
        return None
    outputs = call.run(has_bias=False)
    count = len(outputs) // 2
    biases = [
        Deferred((Dense(context.summed(owners, gates, 0, {0}).squeeze(1)),), gates.shape[1:], gates)
        for gates in outputs[:count]
    ]
    return *outputs[: count + 1], *biases
