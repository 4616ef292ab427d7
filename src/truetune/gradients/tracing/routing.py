"""Calls that move rows by position, where the trace needs more than an operator's rule."""

import numpy as np
import torch

from truetune.gradients.fallback_reason import caller
from truetune.gradients.tracing import allowlist
from truetune.gradients.tracing.op_call import Call, Operand
from truetune.gradients.tracing.taint import PerExample, Taint, rows

aten = torch.ops.aten

# Their marks depend on who calls them, and on values.
ROUTING = (aten.sort.default, aten.histc.default)


def routes_to_experts(call: Call, first: Operand) -> bool:
    if call.op not in ROUTING or not isinstance(first.mark, PerExample):
        return False
    return caller() in allowlist.ROUTES_TO_EXPERTS


def undoes_a_sort(call: Call) -> bool:
    """Such a call writes every row of a new tensor."""
    if call.op is not aten.index_copy_.default or not call["self"].ndim:
        return False
    return len(call["index"].unique()) == call["self"].shape[call["dim"]]


def indexes_selected_rows(call: Call, first: Operand) -> bool:
    mark = first.mark
    if first.name != "self" or not isinstance(mark, PerExample) or not mark.selected:
        return False
    if "index" in call.given:
        return call["dim"] % first.tensor.ndim == mark.axis
    indices = call.get("indices") or ()
    return mark.axis is None or any(index is not None for index in indices[: mark.axis + 1])


def after_routing(call: Call, operand: Operand) -> Taint:
    """Sorted rows keep their owners; the count of rows for each expert only routes them."""
    assert isinstance(operand.mark, PerExample)
    if call.op is aten.histc.default:
        return None
    owners = np.broadcast_to(operand.mark.owners, operand.tensor.shape)
    return rows(0, owners[call.run()[1].cpu().numpy()])
