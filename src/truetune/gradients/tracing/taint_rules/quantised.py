"""Rules for the operators behind bitsandbytes' linear layers. Those on weights alone need none."""

from torch import Tensor

from truetune.gradients.tracing.op_call import Call
from truetune.gradients.tracing.taint_rules.registry import Marked, rule


def _is_row_axis(operand: Marked) -> bool:
    return operand.name == "A" and operand.axis < operand.tensor.ndim - 1


@rule("bitsandbytes::gemm_4bit")
def rows_times_4_bit_weight(call: Call, operand: Marked, output: Tensor) -> int | None:
    return operand.axis if _is_row_axis(operand) else None


@rule("bitsandbytes::int8_vectorwise_quant")
def rows_in_8_bits(call: Call, operand: Marked, output: Tensor) -> int | None:
    """With a threshold, one example's outlier takes its column out of every example's row."""
    is_matrix = operand.tensor.ndim == 2
    return 0 if is_matrix and _is_row_axis(operand) and not call["threshold"] else None


@rule("bitsandbytes::int8_scaled_mm")
def rows_times_8_bit_weight(call: Call, operand: Marked, output: Tensor) -> int | None:
    is_scale = operand.name == "row_stats" and operand.tensor.ndim == 1
    return 0 if call["A"].ndim == 2 and (is_scale or _is_row_axis(operand)) else None
