"""These rules cover element-wise operators, reductions, scans and matrix products."""

import torch
from torch import Tensor

from truetune.gradients.tracing.op_call import Call, axes_of
from truetune.gradients.tracing.taint_rules.registry import TaintedOperand, rule


@rule(
    """_to_copy copy_ copy fill_.Tensor fill.Tensor masked_fill_.Scalar masked_fill_.Tensor
    masked_fill.Tensor floor_divide floor_divide_.Tensor complex polar
    eq_.Scalar ne_.Scalar gt_.Scalar ge_.Scalar lt_.Scalar le_.Scalar threshold_
    eq_.Tensor ne_.Tensor gt_.Tensor ge_.Tensor lt_.Tensor le_.Tensor
    native_dropout bernoulli bernoulli.p bernoulli_.Tensor normal.Tensor_Tensor normal.Tensor_float
    gelu_ mish_ hardswish hardswish_ _prelu_kernel _prelu_kernel_backward
    elu_backward hardshrink_backward hardsigmoid_backward hardswish_backward hardtanh_backward
    leaky_relu leaky_relu_backward mish_backward softplus_backward softshrink_backward
    empty_like zeros_like ones_like full_like rand_like randn_like""",
    tag=torch.Tag.pointwise,
    cacheable=True,
)
def elementwise(call: Call, operand: TaintedOperand, output: Tensor) -> int:
    return operand.axis + output.ndim - operand.tensor.ndim


@rule("log_sigmoid_forward log_sigmoid_backward")
def same_axis(call: Call, operand: TaintedOperand, output: Tensor) -> int:
    return operand.axis


@rule(
    """mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss
    huber_loss_backward soft_margin_loss soft_margin_loss_backward binary_cross_entropy
    binary_cross_entropy_backward binary_cross_entropy_with_logits"""
)
def elementwise_loss(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    # Given different shapes, binary_cross_entropy squeezes where the others broadcast.
    if call["reduction"] or call["self"].shape != call["target"].shape:
        return None
    return elementwise(call, operand, output)


@rule("median.dim nanmedian.dim mode kthvalue", tag=torch.Tag.reduction, cacheable=True)
def reduction(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    reduced = axes_of(call.get("dim"), operand.tensor.ndim)
    if operand.axis in reduced:
        return None
    kept = output.ndim == operand.tensor.ndim
    return operand.axis if kept else operand.axis - sum(axis < operand.axis for axis in reduced)


@rule(
    """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data
    cumsum cumsum_ cumprod cumprod_ cummax cummin logcumsumexp sort sort.stable topk
    glu glu_backward _fft_r2c _fft_c2r _fft_c2c linalg_cross""",
    cacheable=True,
)
def along_other_axes(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return None if operand.axis in axes_of(call["dim"], operand.tensor.ndim) else operand.axis


@rule("bucketize.Tensor isin.Tensor_Tensor")
def looked_up_in_a_shared_list(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    if call.get("assume_unique"):  # a value that two examples share would count as found
        return None
    return operand.axis if operand.name in ("self", "elements") else None


@rule("searchsorted.Tensor")
def looked_up_in_its_own_list(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return (
        operand.axis if operand.name == "self" or operand.axis < operand.tensor.ndim - 1 else None
    )


@rule("mm bmm addmm baddbmm addmm_ baddbmm_", cacheable=True)
def matrix_product(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    left, right = [name for name in call.info.names if name not in ("beta", "alpha")][-2:]
    if operand.name not in (left, right):
        return elementwise(call, operand, output)
    contracted = output.ndim - (1 if operand.name == left else 2)
    return None if operand.axis == contracted else operand.axis


@rule("mv addmv")
def matrix_times_vector(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return 0 if operand.name != "vec" and operand.axis == 0 else None


@rule("_grouped_mm transformers::grouped_mm_fallback")
def rows_times_their_expert(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    is_rows = operand.name == call.info.names[0] and operand.tensor.ndim == output.ndim == 2
    # Rows beyond the last expert's are left as they were in memory, with whatever that held.
    return 0 if is_rows and operand.axis == 0 and call["offs"][-1] == len(output) else None


@rule("transformers::grouped_mm_fallback_backward")
def expert_input_gradient(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    is_rows = operand.name in ("input", "grad_output") and output.ndim == 2
    return 0 if is_rows and operand.axis == 0 else None


@rule("tril triu tril_ triu_ linalg_solve_triangular _cdist_backward")
def each_matrix_alone(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    is_batch_axis = operand.axis < operand.tensor.ndim - 2
    return elementwise(call, operand, output) if is_batch_axis else None


@rule("linalg_inv_ex linalg_cholesky_ex linalg_matrix_exp")
def function_of_each_matrix(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return operand.axis if operand.axis < operand.tensor.ndim - 2 else None


@rule("_cdist_forward _euclidean_dist")
def distances(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    if operand.axis == operand.tensor.ndim - 2:
        return output.ndim - (2 if operand.name == "x1" else 1)
    return each_matrix_alone(call, operand, output)
