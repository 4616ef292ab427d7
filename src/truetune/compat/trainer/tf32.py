"""The field `tf32`, which transformers would set for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def matmul_precision(tf32: bool | None) -> Iterator[None]:
    """Lets a GPU round fp32 products to TF32, or forbids it, while the block lasts."""
    if tf32 is None:
        yield
        return
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if tf32 else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
