"""Multiplies fp32 matrices on a CPU, by whichever of torch's two back ends is quicker on it.

torch sends them to MKL. oneDNN equals it on a Xeon, and on AMD's processors with AVX-512 is from a
fifth quicker to twice as quick. Both compute in full fp32.
"""

import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.gradients.fast_paths import fast_paths_are_on
from truetune.gradients.kernels import torch_product
from truetune.gradients.opaque import RECORDER

aten = torch.ops.aten

_LEAST_WORK = 1 << 21  # multiplications; below this, the call itself costs more
_WIDE = 64
_LARGE_GAIN = 1.6
_BLOCK_ELEMENTS = 1 << 21


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Computes `left @ right + bias` for matrices and a vector. Autograd does not see it."""
    if not _suits_onednn(left, right, bias):
        return torch_product(left, right, bias)
    is_dense = right.is_contiguous() or right.T.is_contiguous()
    return torch_private.onednn_linear(left, (right if is_dense else right.contiguous()).T, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if not _suits_onednn(left, right, None, is_copied=True):
        total.addmm_(left, right)
        return
    rows = max(_BLOCK_ELEMENTS // total.shape[1], 1)  # oneDNN cannot add in place
    for part, factor in zip(total.split(rows), left.split(rows), strict=True):
        part += product(factor, right)


def products(left: Tensor, right: Tensor) -> Tensor:
    """Computes `left @ right` for two stacks of matrices."""
    count, height, inner = left.shape
    is_small = not count or height * inner * right.shape[2] < _LEAST_WORK
    if is_small or not _suits_onednn(left[0], right[0], None, is_copied=True):
        return torch.bmm(left, right)
    result = left.new_empty(len(left), left.shape[1], right.shape[2])
    for matrix, one, other in zip(result, left, right, strict=True):
        matrix.copy_(product(one, other))
    return result


def _addmm(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    is_a_row = bias.shape == right.shape[1:]
    return product(left, right, bias) if is_a_row else aten.addmm.default(bias, left, right)


# For calls without keywords.
CPU_KERNELS: dict[Any, Callable[..., Tensor]] = {
    aten.mm.default: product,
    aten.addmm.default: _addmm,
}


class QuickProducts(torch_private.TorchDispatchMode):
    """Swaps the kernels in passes outside the trace, which swaps them itself."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs) if kwargs else CPU_KERNELS.get(op, op)(*args)


def no_dispatch_mode_active() -> bool:
    """Tells whether no dispatch mode is waiting for operators, but for our own."""
    modes = torch_private.dispatch_modes()
    return all(type(mode) is QuickProducts or mode is RECORDER.get() for mode in modes)


def quick_products(model: nn.Module) -> AbstractContextManager[object]:
    """Returns `QuickProducts` if the model is wide enough to pay for Python at every operator."""
    if not fast_paths_are_on() or torch_private.is_simulating():
        return nullcontext()
    is_wide = any(w.is_cpu and w.ndim > 1 and w.numel() >= 1 << 17 for w in model.parameters())
    return QuickProducts() if is_wide and _onednn_is_much_quicker() else nullcontext()


def _suits_onednn(
    left: Tensor, right: Tensor, bias: Tensor | None, is_copied: bool = False
) -> bool:
    """`is_copied`: the result goes into another tensor, where MKL would write it directly."""
    if not left.is_cpu or left.ndim != 2 or right.ndim != 2:
        return False
    if left.shape[1] != right.shape[0] or left.numel() * right.shape[1] < _LEAST_WORK:
        return False
    operands = (left, right) if bias is None else (left, right, bias)
    is_plain = all(
        type(each) in (Tensor, nn.Parameter)
        and (each.dtype, each.layout, each.is_cpu) == (torch.float32, torch.strided, True)
        and not each.is_neg()
        for each in operands
    )
    is_dense = bias is None or bias.is_contiguous()
    if not (is_plain and is_dense and torch.backends.mkldnn.enabled):
        return False
    is_wide = min(*left.shape, right.shape[1]) >= _WIDE
    is_easy = is_wide and left.is_contiguous() and not is_copied
    return (is_easy and _onednn_is_quicker()) or _onednn_is_much_quicker()


@cache
def _onednn_is_quicker() -> bool:
    """This is not timed: so small a gain would be found in one run and missed in the next."""
    features = torch.cpu.get_capabilities()
    is_amd = features.get("sse4a")  # which Intel's processors lack
    return bool(is_amd and features.get("avx512_f")) and torch_private.has_onednn_linear()


@cache
def _onednn_is_much_quicker() -> bool:
    """The gain must pay for copies, thin matrices and Python at every operator."""
    if not torch_private.has_onednn_linear():
        return False
    with torch_private.without_dispatch_modes(), torch.autocast("cpu", enabled=False):
        matrix = torch.ones(384, 384, dtype=torch.float32, device="cpu")
        ways = (
            (lambda: matrix @ matrix.T),
            (lambda: torch_private.onednn_linear(matrix, matrix, None)),
        )
        rounds = [[timeit.timeit(way, number=1) for way in ways] for _ in range(12)]
    usual, onednn = map(min, zip(*rounds, strict=True))
    return usual > _LARGE_GAIN * onednn
