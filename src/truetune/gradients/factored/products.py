"""Multiplies factors with fp32's accuracy, on the tensor cores if they are bf16.

The product of two bf16 numbers is exact in fp32, and tensor cores add such products in fp32. So a
Gram matrix loses nothing there. A factor that is scaled for the clipped sum is no longer bf16, and
rounding it could lengthen a gradient whose rows cancel. So it is split into two bf16 terms, which
leave out at most 2^-16 of each value. `slack_share` covers what is left.
"""

import math

import torch
from torch import Tensor

from truetune.backend import devices
from truetune.backend.precision import at_least_fp32
from truetune.gradients.kernels import Kernels

_LEFT_OUT = 2.0**-16 + 2.0**-23  # by the split, and by the scaling before it
_TERMS_IN_A_ROUNDING = 8


def use_tensor_cores(*factors: Tensor) -> bool:
    """fp16 does not, as a small scale would underflow in it."""
    is_bf16 = all(factor.dtype is torch.bfloat16 for factor in factors)
    return is_bf16 and devices.has_tensor_cores(factors[0])


def products(kernels: Kernels, left: Tensor, right: Tensor) -> Tensor:
    """Computes `left @ right` for two stacks of matrices."""
    if use_tensor_cores(left, right):
        return torch.bmm(left, right, out_dtype=torch.float32)
    left = at_least_fp32(left)
    return kernels.products(left, right.to(left.dtype))


def gram(kernels: Kernels, first: Tensor, second: Tensor) -> Tensor:
    """Returns [examples, rows, rows], the inner products of the rows of two factors."""
    if first is second and not use_tensor_cores(first):
        first = second = at_least_fp32(first)
    return products(kernels, first, second.mT)


def split(factor: Tensor, scales: Tensor) -> Tensor:
    """Returns [..., 2, width] in bf16. `factor * scales` is the first part less the second."""
    parts = factor.new_empty(*factor.shape[:-1], 2, factor.shape[-1])
    rounded, excess = parts.unbind(-2)
    torch.mul(factor, scales, out=rounded)
    torch.addcmul(rounded, factor, scales, value=-1, out=excess)
    return parts


def add_split_product(total: Tensor, left: Tensor, parts: Tensor) -> None:
    """Adds `left.T @ right`, where `parts` is the `split` of the right factor."""
    both = torch.mm(left.T, parts.flatten(1), out_dtype=torch.float32)
    rounded, excess = both.chunk(2, 1)
    total.add_(rounded).sub_(excess)


def slack_share(rows: int, widths: int) -> float:
    """Returns by what share of its terms' size S a squared norm must be raised on tensor cores.

    The split moves an example's gradient by at most `_LEFT_OUT` times the sum, over its rows, of
    the two factors' norms multiplied. By Cauchy-Schwarz that sum is at most sqrt(rows * S), and the
    gradient's own norm is at most sqrt(S). Tensor cores also round each partial sum towards zero,
    where other kernels round to the nearest, so their error grows with the factors' `widths`.
    """
    moved = _LEFT_OUT * math.sqrt(rows)
    return 2 * moved + moved**2 + widths / _TERMS_IN_A_ROUNDING * torch.finfo(torch.float32).eps
