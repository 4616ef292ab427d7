"""Rules for the fused operators behind torch.nn layers."""

from torch import Tensor

from truetune.gradients.calls import Call
from truetune.gradients.rules.registry import Marked, rule

_ACTIVATIONS = {"self", "input", "grad_out", "grad_output", "target", "mean", "rstd"}


def _both_ways(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


@rule("embedding")
def embedding(call: Call, operand: Marked, output: Tensor) -> int | None:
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
        replication_pad3d grid_sampler_2d grid_sampler_3d"""
    )
)
def each_image_alone(call: Call, operand: Marked, output: Tensor) -> int | None:
    """Axis 0 is the batch or, in an image given without one, the channel: apart either way."""
    return 0 if operand.axis == 0 else None


@rule("im2col col2im pixel_shuffle pixel_unshuffle channel_shuffle")
def regrouped_channels(call: Call, operand: Marked, output: Tensor) -> int | None:
    has_batch_axis = max(operand.tensor.ndim, output.ndim) >= 4
    return 0 if has_batch_axis and operand.axis == 0 else None


@rule("convolution native_group_norm")
def batch_first_with_weights(call: Call, operand: Marked, output: Tensor) -> int | None:
    return 0 if operand.name == "input" and _is_batch_axis(call, operand) else None


@rule("convolution_backward native_group_norm_backward")
def batch_first_input_gradient(call: Call, operand: Marked, output: Tensor) -> int | None:
    is_activation = operand.name in _ACTIVATIONS and operand.output == 0
    return 0 if is_activation and _is_batch_axis(call, operand) else None


def _is_batch_axis(call: Call, operand: Marked) -> bool:
    """Group norm takes the batch size as an argument, which need not be the input's."""
    return operand.axis == 0 and call.get("N") in (None, len(operand.tensor))


@rule("native_layer_norm _fused_rms_norm")
def layer_norm(call: Call, operand: Marked, output: Tensor) -> int | None:
    leading = call["input"].ndim - len(call["normalized_shape"])
    return operand.axis if operand.name in _ACTIVATIONS and operand.axis < leading else None


@rule("native_layer_norm_backward _fused_rms_norm_backward")
def layer_norm_input_gradient(call: Call, operand: Marked, output: Tensor) -> int | None:
    return layer_norm(call, operand, output) if operand.output == 0 else None


@rule("native_batch_norm native_batch_norm_backward")
def batch_norm(call: Call, operand: Marked, output: Tensor) -> int | None:
    """Channels stay apart, which is all that instance norm needs; frozen, every element does."""
    if operand.axis == (0 if operand.tensor.ndim == 1 else 1):
        return 0 if output.ndim == 1 else 1
    training = call.get("training") or call.get("train")
    return None if training or output.ndim == 1 else operand.axis


@rule(
    _both_ways(
        """_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"""
    ),
    ignores="philox_seed philox_offset",
)
def attention(call: Call, operand: Marked, output: Tensor) -> int | None:
    """Operands are [batch, heads, ...]; a mask with fewer axes is broadcast over the batch."""
    full_rank = operand.tensor.ndim == 4 or operand.name == "logsumexp"
    return 0 if full_rank and operand.axis == 0 else None


@rule(
    "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward",
    ignores="total_weight",  # read only under a reduction
)
def negative_log_likelihood(call: Call, operand: Marked, output: Tensor) -> int | None:
    batched = call["self"].ndim > 1 and not call["reduction"]
    return 0 if batched and operand.name in _ACTIVATIONS and operand.axis == 0 else None
