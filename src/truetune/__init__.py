"""Fine-tune unmodified PyTorch and Hugging Face models, with or without differential privacy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from truetune.errors import PrivacyError

if TYPE_CHECKING:
    from truetune.checking.check import check
    from truetune.compat.trainer.arguments import (
        DPOConfig,
        Seq2SeqTrainingArguments,
        SFTConfig,
        TrainingArguments,
    )
    from truetune.compat.trainer.dpo import DPOTrainer
    from truetune.compat.trainer.trainer import Seq2SeqTrainer, SFTTrainer, Trainer
    from truetune.gradients.api import backward_clipped

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "PrivacyError",
    "SFTConfig",
    "SFTTrainer",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainingArguments",
    "backward_clipped",
    "check",
]

# Loaded on first use, so that `truetune --help` does not import torch.
_NAMES_IN = {
    "gradients.api": ("backward_clipped",),
    "checking.check": ("check",),
    "compat.trainer.arguments": (
        "TrainingArguments",
        "Seq2SeqTrainingArguments",
        "SFTConfig",
        "DPOConfig",
    ),
    "compat.trainer.dpo": ("DPOTrainer",),
    "compat.trainer.trainer": ("Trainer", "Seq2SeqTrainer", "SFTTrainer"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_IN.items():
        if name in names:
            return getattr(import_module(f"truetune.{module}"), name)
    raise AttributeError(f"module 'truetune' has no attribute {name!r}")
