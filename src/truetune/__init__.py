"""Fine-tune unmodified PyTorch and Hugging Face models, with or without differential privacy."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from truetune.errors import PrivacyError

if TYPE_CHECKING:
    from truetune.checking.check import check
    from truetune.gradients import backward_clipped

__all__ = ["PrivacyError", "backward_clipped", "check"]

# Loaded on first use, so that `truetune --help` does not import torch.
_HOME_OF = {"backward_clipped": "truetune.gradients", "check": "truetune.checking.check"}


def __getattr__(name: str) -> Any:
    if name not in _HOME_OF:
        raise AttributeError(f"module 'truetune' has no attribute {name!r}")
    return getattr(import_module(_HOME_OF[name]), name)
