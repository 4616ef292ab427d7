"""These rules cover the operators behind torch.nn's layers and bitsandbytes' linear ones."""

import numpy as np
from torch import Tensor

from truetune.gradients.tracing.op_call import Call
from truetune.gradients.tracing.taint import NO_OWNER, PerExample
from truetune.gradients.tracing.taint_rules.registry import TaintedOperand, rule

_ACTIVATIONS = {"self", "input", "grad_out", "grad_output", "target", "mean", "rstd"}
# For an output that owes nothing to the operand. Calling it mixed would not do: checkpointing
# reads the shape of all that autograd saves, and the shape of a mixed tensor counts as data.
_NOBODYS = PerExample(None, np.int32(NO_OWNER).tobytes())


def _both_ways(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


@rule("embedding")
def embedding(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return operand.axis if operand.name == "indices" else None


@rule(
    _both_ways(
        """avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices
        _adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d
        upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
        upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d
        _upsample_bilinear2d_aa _upsample_bicubic2d_aa
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d grid_sampler_2d grid_sampler_3d cudnn_grid_sampler"""
    )
)
def each_image_alone(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    """Axis 0 is the batch or, in an image given without one, the channel: apart either way."""
    return 0 if operand.axis == 0 else None


@rule("im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle")
def regrouped_channels(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    has_batch_axis = max(operand.tensor.ndim, output.ndim) >= 4
    return 0 if has_batch_axis and operand.axis == 0 else None


@rule("convolution native_group_norm")
def batch_first_with_weights(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return 0 if operand.name == "input" and _is_batch_axis(call, operand) else None


@rule("convolution_backward native_group_norm_backward")
def batch_first_input_gradient(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    is_activation = operand.name in _ACTIVATIONS and operand.output == 0
    return 0 if is_activation and _is_batch_axis(call, operand) else None


def _is_batch_axis(call: Call, operand: TaintedOperand) -> bool:
    """Group norm takes the batch size as an argument, which need not be the input's."""
    return operand.axis == 0 and call.get("N") in (None, len(operand.tensor))


@rule("native_layer_norm _fused_rms_norm", cacheable=True)
def layer_norm(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    leading = call["input"].ndim - len(call["normalized_shape"])
    return operand.axis if operand.name in _ACTIVATIONS and operand.axis < leading else None


@rule("native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm_input_gradient(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return layer_norm(call, operand, output) if operand.output == 0 else None


@rule("native_batch_norm cudnn_batch_norm")
def batch_norm(call: Call, operand: TaintedOperand, output: Tensor) -> int | PerExample | None:
    """Channels stay apart, which is all that instance norm needs; frozen, every element does."""
    if operand.output == 3:  # cuDNN's scratch space
        return None
    if _is_channel_axis(operand):
        return _channel_axis(output)
    if call["training"]:
        return None
    # On a GPU the other outputs are the running statistics, handed on to the backward pass.
    return operand.axis if operand.output == 0 else _NOBODYS


@rule("native_batch_norm_backward cudnn_batch_norm_backward")
def batch_norm_gradient(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    if operand.name == "reserveSpace":
        return None
    if _is_channel_axis(operand):
        return _channel_axis(output)
    is_frozen = call.get("train") is False  # cuDNN's has no such argument, and always trains
    return operand.axis if is_frozen and operand.output == 0 else None


def _channel_axis(tensor: Tensor) -> int:
    return 0 if tensor.ndim == 1 else 1


def _is_channel_axis(operand: TaintedOperand) -> bool:
    return operand.axis == _channel_axis(operand.tensor)


_ATTENTION = """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""


@rule(_ATTENTION, cacheable=True)
def attention(call: Call, operand: TaintedOperand, output: Tensor) -> int | PerExample | None:
    """After the result and its logsumexp come dropout's seeds, and perhaps a mask for debugging."""
    if operand.output < 2 or output.ndim == 4:
        return _batch_of_heads(call, operand)
    return None if output.is_floating_point() else _NOBODYS


@rule(" ".join(f"{name}_backward" for name in _ATTENTION.split()))
def attention_gradient(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    # Cumulative lengths cut the rows into sequences of their own, whatever axis 0 says.
    is_packed = any(
        lengths is not None and lengths.numel()
        for lengths in (call.get("cum_seq_q"), call.get("cum_seq_k"))
    )
    return None if is_packed or output.ndim != 4 else _batch_of_heads(call, operand)


def _batch_of_heads(call: Call, operand: TaintedOperand) -> int | None:
    """Operands are [batch, heads, ...]; a mask with fewer axes is broadcast over the batch.

    Heads stay apart too, unless they share keys. torch 2.14 makes heads of a 3-D input's batch.
    """
    query, full_rank = call["query"], operand.tensor.ndim == 4 or operand.name == "logsumexp"
    if query.ndim != 4 or not full_rank:
        return None
    has_own_keys = query.shape[1] == call["key"].shape[1] == call["value"].shape[1]
    return operand.axis if operand.axis == 0 or (operand.axis == 1 and has_own_keys) else None


@rule(
    """_thnn_fused_lstm_cell _thnn_fused_lstm_cell_backward_impl
    _thnn_fused_gru_cell _thnn_fused_gru_cell_backward"""
)
def recurrent_cell(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    """A GPU's step of a recurrent layer without cuDNN. Only biases have no batch axis."""
    return 0 if operand.tensor.ndim == output.ndim == 2 and operand.axis == 0 else None


@rule(
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
    ignores="total_weight",  # read only under a reduction
)
def negative_log_likelihood(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    batched = call["self"].ndim > 1 and not call["reduction"]
    return 0 if batched and operand.name in _ACTIVATIONS and operand.axis == 0 else None


def _is_row_axis(operand: TaintedOperand) -> bool:
    return operand.name == "A" and operand.axis < operand.tensor.ndim - 1


@rule("bitsandbytes::gemm_4bit")
def rows_times_4_bit_weight(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return operand.axis if _is_row_axis(operand) else None


@rule("bitsandbytes::int8_vectorwise_quant")
def rows_in_8_bits(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    """With a threshold, one example's outlier takes its column out of every example's row."""
    is_matrix = operand.tensor.ndim == 2
    return 0 if is_matrix and _is_row_axis(operand) and not call["threshold"] else None


@rule("bitsandbytes::int8_scaled_mm")
def rows_times_8_bit_weight(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    is_scale = operand.name == "row_stats" and operand.tensor.ndim == 1
    return 0 if call["A"].ndim == 2 and (is_scale or _is_row_axis(operand)) else None
