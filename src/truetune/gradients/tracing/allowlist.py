"""Lists library code that was read by eye, and the calls that need more than a taint rule.

Each entry of a list is (Python module, function). The comparison with the reference backs it.
"""

from typing import Any

import numpy as np
import torch

from truetune.gradients.fallback_reason import caller
from truetune.gradients.opaque import values_of
from truetune.gradients.tracing.op_call import Call, Operand
from truetune.gradients.tracing.taint import PerExample, Taint, rows

_MASKS = "transformers.masking_utils"

# Reads that choose between a shortcut and a general path with the same result. The trace answers
# with the constant that takes the general path, so that the data decides nothing.
GENERAL_PATH: dict[tuple[str, str], Any] = {
    # The same result only if the attention layers call themselves causal, as a causal mask implies.
    (_MASKS, "_ignore_causal_mask_sdpa"): False,
    (_MASKS, "_ignore_bidirectional_mask_sdpa"): False,
    (_MASKS, "_can_skip_bidirectional_mask_xpu"): False,
    (_MASKS, "flash_attention_mask"): False,
    (_MASKS, "flex_attention_mask"): False,
    (_MASKS, "find_packed_sequence_indices"): False,
    (_MASKS, "create_recurrent_attention_mask"): False,
}

# Reads whose only effect is an error or a warning. They get the true value.
ONLY_VALIDATES = {
    ("transformers.modeling_utils", "warn_if_padding_and_no_attention_mask"),
    ("transformers.utils.import_utils", "torch_compilable_check"),
    # These count the image tokens for an error message.
    ("transformers.models.gemma3.modeling_gemma3", "get_placeholder_mask"),
    ("transformers.models.llava.modeling_llava", "get_placeholder_mask"),
    ("transformers.models.paligemma.modeling_paligemma", "get_placeholder_mask"),
}

# Sorts tokens by expert, multiplies each by its expert's weights and undoes the sort. A sorted
# row's position depends on everybody, but nothing in between uses positions.
ROUTES_TO_EXPERTS = {("transformers.integrations.moe", "grouped_mm_experts_forward")}


aten = torch.ops.aten

# Their taints depend on who calls them, and on values.
ROUTING = (aten.sort.default, aten.histc.default)


def routes_to_experts(call: Call, first: Operand) -> bool:
    if call.op not in ROUTING or not isinstance(first.taint, PerExample):
        return False
    return caller() in ROUTES_TO_EXPERTS


def undoes_a_sort(call: Call) -> bool:
    """Such a call writes every row of a new tensor."""
    if call.op is not aten.index_copy_.default or not call["self"].ndim:
        return False
    return len(call["index"].unique()) == call["self"].shape[call["dim"]]


def indexes_selected_rows(call: Call, first: Operand) -> bool:
    taint = first.taint
    if first.name != "self" or not isinstance(taint, PerExample) or not taint.selected:
        return False
    if "index" in call.given:
        return call["dim"] % first.tensor.ndim == taint.axis
    indices = call.get("indices") or ()
    return taint.axis is None or any(index is not None for index in indices[: taint.axis + 1])


def after_routing(call: Call, operand: Operand) -> Taint:
    """Sorted rows keep their owners; the count of rows for each expert only routes them."""
    assert isinstance(operand.taint, PerExample)
    if call.op is aten.histc.default:
        return None
    owners = np.broadcast_to(operand.taint.owners, operand.tensor.shape)
    return rows(0, owners[values_of(call.run()[1])])
