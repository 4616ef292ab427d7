"""Rows of a gradient that are all zero, which products can leave out.

Padding gives them, and so do the positions of a last layer that no loss reads.
"""

import torch
from torch import Tensor

from truetune.backend import torch_private
from truetune.gradients.fixed_shapes import shapes_are_fixed

_LEAST_ELEMENTS = 1 << 15
_MOST_IN_USE = 0.92  # above this share, copying the others costs more than it saves


def rows_in_use(matrix: Tensor) -> Tensor | None:
    """Their numbers, or None to take them all. Only on a CPU: a GPU would have to be waited for."""
    if not matrix.is_cpu or matrix.numel() < _LEAST_ELEMENTS or matrix.is_complex():
        return None
    if torch_private.is_simulating() or shapes_are_fixed():
        return None
    used = torch.logical_or(matrix.amax(1), matrix.amin(1)).nonzero()[:, 0]
    return used if 0 < len(used) <= _MOST_IN_USE * len(matrix) else None


def among_zeros(matrix: Tensor, used: Tensor | None, height: int) -> Tensor:
    """Undoes `taken`."""
    if used is None:
        return matrix
    places = used.new_zeros(height).index_copy_(0, used, torch.arange(len(used), device="cpu"))
    unused = used.new_ones(height).index_fill_(0, used, 0).nonzero()[:, 0]
    return matrix.index_select(0, places).index_fill_(0, unused, 0)
