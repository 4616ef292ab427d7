"""Says what a tensor's device is good at. Tests patch these, to take a GPU's paths on a CPU."""

from functools import cache

import torch
from torch import Tensor


def reads_are_free(tensor: Tensor) -> bool:
    """Tells whether Python can look at its values without waiting for a device."""
    return tensor.is_cpu


def has_tensor_cores(tensor: Tensor) -> bool:
    """Tells whether its device can multiply bf16 matrices into an fp32 result."""
    return tensor.is_cuda and _is_ampere_or_later(tensor.device)


@cache
def _is_ampere_or_later(device: torch.device) -> bool:
    is_nvidia = torch.cuda.is_available() and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 0)
