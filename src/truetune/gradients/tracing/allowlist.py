"""Library code that was read by eye, and what the trace may assume inside it.

Each entry is (Python module, function). The comparison with the loop backs every one of them.
"""

from typing import Any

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
