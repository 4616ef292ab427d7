"""These rules cover operators that copy, join or pad tensors, and their gradients."""

import numpy as np
from torch import Tensor

from truetune.gradients.tracing.op_call import Call, axes_of
from truetune.gradients.tracing.taint import NO_OWNER, PerExample, rows
from truetune.gradients.tracing.taint_rules.registry import TaintedOperand, rule


def _spread(
    operand: TaintedOperand, output: Tensor, axis: int, where: slice | int
) -> PerExample | None:
    """Returns the operand's owners at `where` along the output's `axis`, and nobody's elsewhere."""
    if operand.rows.selected:
        return None
    owners = np.full(output.shape[axis], NO_OWNER, np.int32)
    owners[where] = operand.rows.owners[0] if operand.rows.axis is None else operand.rows.owners
    return rows(axis, owners)


@rule("cat", places_whole=True, cacheable=True)
def concatenate(call: Call, operand: TaintedOperand, output: Tensor) -> int | PerExample | None:
    axis = call["dim"] % output.ndim
    if operand.rows.axis not in (axis, None):
        return operand.axis
    earlier = call["tensors"][: operand.position]
    start = sum(part.shape[axis] for part in earlier if part.ndim == output.ndim)
    return _spread(operand, output, axis, slice(start, start + operand.tensor.shape[axis]))


@rule("stack select_backward", places_whole=True, cacheable=True)
def new_axis(call: Call, operand: TaintedOperand, output: Tensor) -> int | PerExample | None:
    axis = call["dim"] % output.ndim
    if operand.rows.axis is not None:
        return operand.axis + (operand.axis >= axis)
    index = call.get("index")
    return _spread(operand, output, axis, operand.position if index is None else index)


@rule("slice_backward", places_whole=True, cacheable=True)
def slice_gradient(call: Call, operand: TaintedOperand, output: Tensor) -> int | PerExample | None:
    axis = call["dim"] % output.ndim
    if operand.rows.axis not in (axis, None) or operand.tensor.shape == output.shape:
        return operand.rows.axis
    return _spread(operand, output, axis, slice(call["start"], call["end"], call["step"]))


@rule("repeat")
def repeat(call: Call, operand: TaintedOperand, output: Tensor) -> int | PerExample | None:
    axis = operand.axis + output.ndim - operand.tensor.ndim
    times = call["repeats"][axis]
    if times == 1:
        return axis
    return None if operand.rows.selected else rows(axis, np.tile(operand.rows.owners, times))


@rule("flip roll")
def reorder_other_axes(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return None if operand.axis in axes_of(call["dims"], output.ndim) else operand.axis


@rule("constant_pad_nd")
def pad(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    pair = 2 * (output.ndim - 1 - operand.axis)
    return None if any(call["pad"][pair : pair + 2]) else operand.axis


@rule("unfold_backward")
def unfold_gradient(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    return None if operand.axis == call["dim"] % output.ndim else operand.axis


@rule("diagonal_backward diag_embed")
def onto_a_diagonal(call: Call, operand: TaintedOperand, output: Tensor) -> int | None:
    diagonal = axes_of([call["dim1"], call["dim2"]], output.ndim)
    others = [axis for axis in range(output.ndim) if axis not in diagonal]
    return others[operand.axis] if operand.axis < len(others) else None
