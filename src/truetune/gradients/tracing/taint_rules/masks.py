"""These rules cover reading and writing through a boolean mask that the data decides.

The k-th selected element is the k-th in the whole batch, so its position depends on everybody.
That is harmless only if every element ends up in the slice of the example that it came from.
"""

import numpy as np
from torch import Tensor

from truetune.gradients.tracing.op_call import Call
from truetune.gradients.tracing.taint import NO_OWNER, Owners, PerExample, Taint, rows
from truetune.gradients.tracing.taint_rules.registry import TaintedOperand, rule


def _selection(mask: Tensor, taint: PerExample) -> Owners:
    """Returns the owner of each element that `mask` keeps of a tensor that `taint` describes."""
    return taint.owners[mask.nonzero()[:, taint.axis].cpu().numpy()]


def _owners_along(taint: Taint, axis: int) -> Owners | None:
    has_owners = (
        isinstance(taint, PerExample) and taint.axis == axis and NO_OWNER not in taint.owners
    )
    return taint.owners if has_owners and isinstance(taint, PerExample) else None


def read_by_mask(call: Call, operand: TaintedOperand) -> PerExample | None:
    mask, *others = call["indices"]
    if others or operand.rows.selected or operand.axis >= mask.ndim:
        return None
    return rows(0, _selection(mask, operand.rows), selected=True)


def write_by_mask(call: Call, operand: TaintedOperand) -> int | PerExample | None:
    mask, *others = call["indices"]
    values, of_mask = call["values"], operand.taint_of("indices")
    if others or not isinstance(of_mask, PerExample) or of_mask.axis is None:
        return None
    rank = call["self"].ndim - mask.ndim + 1
    of_values = operand.taint_of("values")
    # Every selected element gets the same: a broadcast, or the zeros of the backward pass.
    if values.ndim < rank or values.shape[-rank] == 1 or (of_values is None and not values.any()):
        return None if operand.name == "values" else operand.axis
    owners = _owners_along(of_values, values.ndim - rank)
    if owners is None or not np.array_equal(owners, _selection(mask, of_mask)):
        return None
    return of_mask if operand.name == "values" else operand.axis


def _rows_filled(mask: Tensor, taint: Taint, shape: tuple[int, ...]) -> Owners | None:
    """Returns the owner of each row of a tensor of `shape` that holds just what `mask` selects."""
    owners = _owners_along(taint, 0)
    if owners is None or not shape or (isinstance(taint, PerExample) and taint.selected):
        return None
    counts = mask.reshape(len(mask), -1).sum(1).cpu().numpy()
    row = max(int(np.prod(shape[1:])), 1)
    if (counts % row).any() or counts.sum() != shape[0] * row:
        return None
    return owners.repeat(counts // row)


@rule("masked_scatter masked_scatter_")
def fill_selected_in_order(
    call: Call, operand: TaintedOperand, output: Tensor
) -> int | PerExample | None:
    """A vision-language model uses this to put each image's patches among its text's tokens."""
    mask, of_mask = call["mask"], operand.taint_of("mask")
    if not mask.ndim == call["self"].ndim == output.ndim:
        return None
    filled = _rows_filled(mask.expand_as(output), of_mask, call["source"].shape)
    owners = _owners_along(operand.taint_of("source"), 0)
    if filled is None or owners is None or not np.array_equal(filled, owners):
        return None
    assert isinstance(of_mask, PerExample)
    return of_mask if operand.name == "source" else operand.axis


@rule("masked_scatter_backward")
def take_selected_in_order(
    call: Call, operand: TaintedOperand, output: Tensor
) -> PerExample | None:
    mask, gradient = call["mask"], call["grad_output"]
    if mask.ndim != gradient.ndim or operand.rows != operand.taint_of("mask"):
        return None
    filled = _rows_filled(mask.expand_as(gradient), operand.rows, output.shape)
    return None if filled is None else rows(0, filled)
