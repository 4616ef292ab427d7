"""Finds models whose answer for an example changes when it is padded.

Such a model would let one long record move everybody's gradient, so its micro-batches hold
examples of a single length.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from truetune.backend.architectures import unwrapped
from truetune.data.example import IGNORE_INDEX
from truetune.distributed.process_group import Ranks
from truetune.gradients.verification.trial_modes import in_fp32
from truetune.models.objectives.task_loss import TaskLosses, evaluating
from truetune.tasks.base import Task

ONE_LENGTH = "Padding changes this model's answers, so each forward pass holds one length."
_TOLERANCE = 1e-4  # It is relative, and fp32 rounding stays well below it.


def depends_on_padding(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, task: Task, device: torch.device
) -> bool:
    """The answer follows from the model alone, never from the data."""
    if task.reads_images:
        return False
    rescales = rescales_with_length(unwrapped(model).config)
    return rescales or _padding_moves_logits(model, tokenizer, task, device)


def without_needless_mask(losses_of: TaskLosses, model: nn.Module, ranks: Ranks) -> TaskLosses:
    """A collective, for records that truetune pads itself. Dummy tokens decide."""
    if not losses_of.task.is_causal:
        return losses_of
    ids = torch.arange(4, 12, device=ranks.device).repeat(2, 1)
    mask = (ids < 9).long()
    batch, plain = {"input_ids": ids, "attention_mask": mask}, TaskLosses(losses_of.task)
    ways = plain, replace(plain, needs_mask=False)
    try:
        with evaluating(model), in_fp32(ranks.device):
            expected, found = [way.logits(model, batch)[mask.bool()] for way in ways]
        is_needed = not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max()
    except Exception:  # If the fault is the model's own, it shows later.
        is_needed = True
    return replace(losses_of, needs_mask=bool(ranks.all_reduce_max(is_needed)))


def rescales_with_length(config: Any) -> bool:
    """Such positions change only past a long length, which a short probe would not reach."""
    is_known = isinstance(config, PreTrainedConfig)
    return is_known and _rescales(getattr(config.get_text_config(), "rope_parameters", None))


def _rescales(rope: Any) -> bool:
    if not isinstance(rope, dict):
        return False
    kind = str(rope.get("rope_type"))
    return "dynamic" in kind or kind == "longrope" or any(map(_rescales, rope.values()))


def _padding_moves_logits(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, task: Task, device: torch.device
) -> bool:
    ids = torch.tensor([tokenizer("one two three four")["input_ids"][-6:]], device=device)
    alone = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids}
    fill = {"input_ids": tokenizer.pad_token_id, "attention_mask": 0, "labels": IGNORE_INDEX}
    padded = {key: F.pad(value, (0, 2), value=fill[key]) for key, value in alone.items()}
    # Coarser rounding would hide the effect of padding, or be mistaken for it.
    with evaluating(model), in_fp32(device):
        expected, found = (TaskLosses(task).logits(model, batch) for batch in (alone, padded))
    difference = (found[:, : expected.size(1)] - expected).abs().max()
    return bool(difference > _TOLERANCE * expected.abs().max())
