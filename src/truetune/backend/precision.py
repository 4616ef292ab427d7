"""Keeps all of fp32's digits in the arithmetic that the clipping bound relies on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from truetune.backend import torch_private

# torch's norm adds one element after another, which loses digits on longer runs.
_RUN = 4096


def at_least_fp32(tensor: Tensor) -> Tensor:
    if tensor.dtype is torch.float32:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(device: torch.device) -> AbstractContextManager[None]:
    """Products of fp32 tensors really are fp32 in here: no autocast, TF32 or bf16 kernels."""
    if torch_private.has_reduced_matmul_precision() or torch.is_autocast_enabled(device.type):
        return _switched_to_full_precision(device)
    return nullcontext()


@contextmanager
def _switched_to_full_precision(device: torch.device) -> Iterator[None]:
    backends: Any = torch.backends
    casts = torch.is_autocast_enabled(device.type)  # Entering it is slow, and seldom needed.
    no_casts = torch.autocast(device.type, enabled=False) if casts else nullcontext()
    with ieee_fp32(backends.cuda.matmul, backends.mkldnn.matmul), no_casts:
        yield


@contextmanager
def ieee_fp32(*switches: Any) -> Iterator[None]:
    """These parts of `torch.backends` compute fp32 in neither TF32 nor bf16 in here."""
    reduced = [(s, s.fp32_precision) for s in switches if s.fp32_precision in ("tf32", "bf16")]
    try:
        for switch, _ in reduced:
            switch.fp32_precision = "ieee"
        yield
    finally:
        for switch, precision in reduced:
            switch.fp32_precision = precision


def sum_of_squares(gradients: Tensor) -> Tensor:
    """Returns one sum for each slice along axis 0."""
    order = sorted(range(1, gradients.ndim), key=gradients.stride().__getitem__, reverse=True)
    flat = gradients.permute(0, *order).reshape(len(gradients), -1)
    whole = flat.shape[1] // _RUN * _RUN
    squares = torch.linalg.vector_norm(flat[:, whole:], dim=1).square()
    if whole:
        runs = flat[:, :whole].unflatten(1, (-1, _RUN))
        squares += torch.linalg.vector_norm(runs, dim=2).square().sum(1)
    return squares
