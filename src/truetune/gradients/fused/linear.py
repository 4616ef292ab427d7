"""Runs a linear layer and its LoRA adapter as one step of autograd, in place of up to forty.

If the examples plainly own the rows, the trace does not look inside and the step sets its own
taints: an output row depends on its input row and the weights. Otherwise the same arithmetic runs
in operators that the trace follows. Both save the same tensors, as checkpointing requires.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from truetune.backend import torch_private
from truetune.backend.precision import full_precision
from truetune.gradients.factored.forms import taken
from truetune.gradients.fixed_shapes import shapes_are_fixed
from truetune.gradients.fused.cpu_matmul import add_product, no_dispatch_mode_active, product
from truetune.gradients.tracing.deferred import Deferred, from_gradients
from truetune.gradients.tracing.dispatch_mode import TaintDispatchMode, running_trace
from truetune.gradients.tracing.taint import PerExample


class Operands(NamedTuple):
    """The result is `rows @ weight.T + bias + scale * (dropped or rows) @ down.T @ up.T`."""

    rows: Any
    weight: Any
    bias: Any = None
    dropped: Any = None  # `rows` after the adapter's dropout, if it has any
    down: Any = None
    up: Any = None


def linear_step(operands: Operands, scale: float, is_transposed: bool) -> Tensor:
    """Call it without function modes. `is_transposed`: the weight is [in, out], as in GPT-2."""
    return _LinearStep.apply(*operands, scale, is_transposed)


class _LinearStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        given, (ctx.scale, ctx.is_transposed) = Operands(*arguments[:6]), arguments[6:]
        trace = torch_private.innermost_dispatch_mode()
        if not isinstance(trace, TaintDispatchMode):
            # Selective checkpointing, for one, keeps products, which must then stay unchanged.
            result, low = (
                _forward_fused(ctx, given)
                if no_dispatch_mode_active()
                else _forward_traced(ctx, given)
            )
        elif trace.first_read is None and (taint := _plain_taint(trace, given)):
            with torch_private.without_innermost_dispatch_mode():
                result, low = _forward_fused(ctx, given)
            trace.used_half_precision |= result.element_size() < 4
            _assign(trace, taint, result, low)
        else:
            result, low = _forward_traced(ctx, given)
        feeds_adapter = given.down is not None and given.dropped is None
        kept = given.rows if ctx.needs_input_grad[1] or feeds_adapter else None
        ctx.save_for_backward(kept, given.weight, None, given.dropped, given.down, given.up, low)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        *operands, low = ctx.saved_tensors  # checkpointing runs the model here, in full view
        with torch_private.without_function_modes():
            return *_gradients(ctx, gradients[0], Operands(*operands), low), None, None


def _plain_taint(
    trace: TaintDispatchMode, given: Operands, *more: Tensor | None
) -> PerExample | None:
    data = [each for each in (given.rows, given.dropped, *more) if each is not None]
    if any(type(tensor) is not Tensor for tensor in data):
        return None
    return trace.equal_runs_of(data, (given.weight, given.bias, given.down, given.up))


def _assign(trace: TaintDispatchMode, taint: PerExample, *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None:
            trace.taint_store.assign(tensor, taint)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2)


def _shaped(matrix: Tensor, like: Tensor) -> Tensor:
    """Autograd must not see a view, which it would forbid the model to change in place."""
    return matrix.view(*like.shape[:-1], -1).detach()


def _forward_fused(ctx: Any, given: Operands) -> tuple[Tensor, Tensor | None]:
    """Returns the result, and the adapter's scaled rows of low rank."""
    inputs = _flat(given.rows)
    result = product(inputs, given.weight if ctx.is_transposed else given.weight.T, given.bias)
    if given.down is None:
        return _shaped(result, given.rows), None
    low = product(inputs if given.dropped is None else _flat(given.dropped), given.down.T)
    add_product(result, low.mul_(ctx.scale), given.up.T)
    return _shaped(result, given.rows), _shaped(low, given.rows)


def _forward_traced(ctx: Any, given: Operands) -> tuple[Tensor, Tensor | None]:
    given, low = Operands(*(each if each is None else each.detach() for each in given)), None
    with torch.enable_grad():  # or the trace would take a recomputed product for a gradient
        weight = given.weight.T if ctx.is_transposed else given.weight
        result = F.linear(given.rows, weight, given.bias)
        if given.down is not None:
            low = F.linear(_adapter_input(given), given.down) * ctx.scale
            result = result + F.linear(low, given.up)
    return result.detach(), low


def _adapter_input(given: Operands) -> Tensor:
    return given.rows if given.dropped is None else given.dropped


def _gradients(ctx: Any, gradient: Tensor, saved: Operands, low: Tensor | None) -> Operands:
    if torch.is_grad_enabled() or torch.is_autocast_enabled(gradient.device.type):
        return _backward_traced(ctx, gradient, saved)
    if running_trace() is None:
        return _backward_fused(ctx, gradient, saved, low, None)
    trace = torch_private.innermost_dispatch_mode()
    defers = isinstance(trace, TaintDispatchMode) and trace.defers_sums()
    if not defers or not (taint := _plain_taint(trace, saved, gradient, low)):
        return _backward_traced(ctx, gradient, saved)
    with torch_private.without_innermost_dispatch_mode():
        found = _backward_fused(ctx, gradient, saved, low, trace)
    _assign(trace, taint, found.rows, found.dropped)
    return found


def _backward_fused(
    ctx: Any, gradient: Tensor, saved: Operands, low: Tensor | None, trace: TaintDispatchMode | None
) -> Operands:
    wanted, whole = Operands(*ctx.needs_input_grad[:6]), _flat(gradient)
    used, found = rows_in_use(whole), {}
    grad_output = taken(whole, used)
    if low is not None:
        grad_low = product(grad_output, saved.up).mul_(ctx.scale)
    if wanted.rows:
        of_rows = product(grad_output, saved.weight.T if ctx.is_transposed else saved.weight)
        if low is not None and saved.dropped is None:
            add_product(of_rows, grad_low, saved.down)
        found["rows"] = _shaped(among_zeros(of_rows, used, len(whole)), gradient)
    if wanted.dropped:
        of_dropped = product(grad_low, saved.down)
        found["dropped"] = _shaped(among_zeros(of_dropped, used, len(whole)), gradient)

    def of_matrix(left: Tensor, right: Tensor) -> Tensor:
        if trace is None:
            left, right = (
                grad_output if each is whole else taken(each, used) for each in (left, right)
            )
            return product(left.T, right)
        owners = np.arange(trace.examples, dtype=np.int32).repeat(len(whole) // trace.examples)
        with full_precision(whole.device):
            form = trace.grad_context.outer(owners, left, right, used)
        return Deferred((form,), (left.shape[1], right.shape[1]), whole)

    if wanted.weight:
        factors = whole, _flat(saved.rows)
        found["weight"] = of_matrix(*(factors[::-1] if ctx.is_transposed else factors))
    if wanted.bias:
        found["bias"] = (
            grad_output.sum(0) if trace is None else _sums_by_example(whole, trace.examples)
        )
    if wanted.down:
        whole_low = among_zeros(grad_low, used, len(whole))
        found["down"] = of_matrix(whole_low, _flat(_adapter_input(saved)))
    if wanted.up and low is not None:
        found["up"] = of_matrix(whole, _flat(low))
    return Operands(*map(found.get, Operands._fields))


def _sums_by_example(whole: Tensor, examples: int) -> Deferred:
    dtype = torch.promote_types(whole.dtype, torch.float32)
    sums = from_gradients(whole.unflatten(0, (examples, -1)).sum(1, dtype=dtype))
    return Deferred(sums.forms, sums.shape, whole)


def _backward_traced(ctx: Any, gradient: Tensor, saved: Operands) -> Operands:
    """This uses the operands alone, so that the gradients can be differentiated in turn."""
    wanted, grad_output, found = Operands(*ctx.needs_input_grad[:6]), _flat(gradient), {}
    if wanted.rows:
        found["rows"] = gradient @ (saved.weight.T if ctx.is_transposed else saved.weight)
    if wanted.weight:
        inputs = _flat(saved.rows)
        found["weight"] = inputs.T @ grad_output if ctx.is_transposed else grad_output.T @ inputs
    if wanted.bias:
        found["bias"] = grad_output.sum(0)
    if saved.down is not None:
        inputs, grad_low = _flat(_adapter_input(saved)), gradient @ saved.up * ctx.scale
        if wanted.dropped:
            found["dropped"] = grad_low @ saved.down
        elif wanted.rows and saved.dropped is None:
            found["rows"] = found["rows"] + grad_low @ saved.down
        if wanted.down:
            found["down"] = _flat(grad_low).T @ inputs
        if wanted.up:
            found["up"] = grad_output.T @ (inputs @ saved.down.T * ctx.scale)
    return Operands(*map(found.get, Operands._fields))


_LEAST_ELEMENTS = 1 << 15
_MOST_IN_USE = 0.92  # above this share, copying the others costs more than it saves


def rows_in_use(matrix: Tensor) -> Tensor | None:
    """Returns the rows that are not all zero, as padding's are, or None to take them all.

    Only a CPU looks, since a GPU would have to be waited for.
    """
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
