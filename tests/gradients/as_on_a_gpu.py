"""Takes a GPU's paths through the engine on a CPU, with stand-ins for its tensor cores."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from truetune.backend import devices

_TERMS_AT_ONCE = 16


def _towards_zero(exact):
    nearest = exact.float()
    is_beyond = nearest.double().abs() > exact.abs()
    return torch.where(is_beyond, nearest.nextafter(torch.zeros(())), nearest)


def truncating_product(left, right, out_dtype):
    """Tensor cores add a few exact products at a time, and round each sum towards zero."""
    assert (left.dtype, right.dtype, out_dtype) == (torch.bfloat16, torch.bfloat16, torch.float32)
    total = torch.zeros(*left.shape[:-1], right.shape[-1])
    for a, b in zip(left.split(_TERMS_AT_ONCE, -1), right.split(_TERMS_AT_ONCE, -2), strict=True):
        total = _towards_zero(total + a.double() @ b.double())
    return total


@contextmanager
def as_on_a_gpu(product=truncating_product):
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm.dtype", product, "CPU")
    library.impl("bmm.dtype", product, "CPU")
    try:
        with (
            patch.object(devices, "has_tensor_cores", lambda tensor: True),
            patch.object(devices, "reads_are_free", lambda tensor: False),
        ):
            yield
    finally:
        library._destroy()
