"""Collects the fused layers and kernel swaps that traced and ordinary passes are given."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from torch import nn

from truetune.gradients.fused import cpu_matmul
from truetune.gradients.fused.dropout import DROPOUT_LAYERS, draw_mask
from truetune.gradients.fused.forward_override import override_forwards
from truetune.gradients.fused.linear import LINEAR_LAYERS
from truetune.gradients.kernels import Kernels

FUSED_KERNELS = Kernels(
    cpu_matmul.product,
    cpu_matmul.add_product,
    cpu_matmul.products,
    operators=cpu_matmul.CPU_KERNELS | {torch.ops.aten.bernoulli_.float: draw_mask},
    override_layers=partial(override_forwards, overrides=LINEAR_LAYERS),
)


@contextmanager
def fused_layers(model: nn.Module, products: AbstractContextManager[object]) -> Iterator[None]:
    """Speeds up an ordinary forward and backward pass, which no tracer watches."""
    with products, override_forwards(model, {**LINEAR_LAYERS, **DROPOUT_LAYERS}):
        yield
