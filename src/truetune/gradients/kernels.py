"""Names the kernels that a traced pass computes with. Faster ones are passed in from above."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


def torch_product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return left.mm(right) if bias is None else bias.addmm(left, right)


@dataclass(frozen=True, eq=False)
class Kernels:
    """Each field defaults to torch's own code. Another may change time and rounding, no more."""

    product: Callable[..., Tensor] = torch_product  # left @ right + bias
    add_product: Callable[[Tensor, Tensor, Tensor], object] = Tensor.addmm_
    products: Callable[[Tensor, Tensor], Tensor] = torch.bmm
    operators: Mapping[Any, Callable[..., Tensor]] = field(default_factory=dict)  # by overload
    override_layers: Callable[[nn.Module], AbstractContextManager[object]] = nullcontext


TORCH_KERNELS = Kernels()
