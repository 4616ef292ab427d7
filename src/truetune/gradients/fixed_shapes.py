"""Keeps an example from changing how another is rounded.

A kernel's order of summation follows the shapes of its operands. In half precision another order
moves each gradient by about a hundredth, and over a batch that adds up to more than one clipped
gradient. So a pass has a fixed number of rows, and no product takes its shape from the values.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.backend import torch_private
from truetune.gradients.kernels import Kernels
from truetune.gradients.opaque import values_of

_SHAPES_ARE_FIXED = ContextVar("shapes_are_fixed", default=False)
_ROW_MULTIPLE = 16


@contextmanager
def fixed_shapes() -> Iterator[None]:
    """Traced passes in here take no short cut whose shapes depend on the batch's values."""
    token = _SHAPES_ARE_FIXED.set(True)
    try:
        yield
    finally:
        _SHAPES_ARE_FIXED.reset(token)


def shapes_are_fixed() -> bool:
    return _SHAPES_ARE_FIXED.get() and not torch_private.is_simulating()


def block_height(rows: int, blocks: int) -> int:
    """Returns the height at which about this many blocks hold `rows`."""
    return max(-(-rows // (blocks * _ROW_MULTIPLE)), 1) * _ROW_MULTIPLE


def product_in_blocks(
    kernels: Kernels, left: Tensor, right: Tensor, bias: Tensor | None, height: int
) -> Tensor:
    """Computes `left @ right + bias` by products of `height` rows, however many `left` has."""
    blocks = F.pad(left, (0, 0, 0, -len(left) % height)).split(height)
    return torch.cat([kernels.product(block, right, bias) for block in blocks])[: len(left)]


def grouped_product(kernels: Kernels, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Multiplies each expert's rows by its weight, in blocks of a height that ignores routing."""
    result = rows.new_zeros(len(rows), weights.shape[2])
    height = block_height(len(rows), len(weights))
    spans = pairwise([0, *values_of(ends).tolist()])
    for weight, (start, end) in zip(weights, spans, strict=True):
        if start < end:
            result[start:end] = product_in_blocks(kernels, rows[start:end], weight, None, height)
    return result
