"""Runs a linear layer and its LoRA adapter as one step of autograd, in place of up to forty.

If the examples plainly own the rows, the trace does not look inside and the step sets its own
taints: an output row depends on its input row and the weights. Otherwise the same arithmetic runs
in operators that the trace follows. Both save the same tensors, as checkpointing requires.
"""

from types import BuiltinFunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.precision import full_precision
from truetune.gradients.fused.cpu_matmul import add_product, no_dispatch_mode_active, product
from truetune.gradients.fused.forward_override import Overrides, is_unpatched, kind_of
from truetune.gradients.tracing.deferred import Deferred, from_gradients
from truetune.gradients.tracing.dispatch_mode import TaintDispatchMode, running_trace
from truetune.gradients.tracing.taint import PerExample

_LINEAR = "torch.nn.modules.linear", "Linear"
_TRANSPOSED = "transformers.pytorch_utils", "Conv1D"
_ADAPTED = "peft.tuners.lora.layer", "Linear"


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
            forward = _forward_fused if no_dispatch_mode_active() else _forward_traced
            result, low = forward(ctx, given)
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
    wanted, grad_output, found = Operands(*ctx.needs_input_grad[:6]), _flat(gradient), {}
    if low is not None:
        grad_low = product(grad_output, saved.up).mul_(ctx.scale)
    if wanted.rows:
        of_rows = product(grad_output, saved.weight.T if ctx.is_transposed else saved.weight)
        if low is not None and saved.dropped is None:
            add_product(of_rows, grad_low, saved.down)
        found["rows"] = _shaped(of_rows, gradient)
    if wanted.dropped:
        found["dropped"] = _shaped(product(grad_low, saved.down), gradient)

    def of_matrix(left: Tensor, right: Tensor) -> Tensor:
        if trace is None:
            return product(left.T, right)
        owners = np.arange(trace.examples, dtype=np.int32).repeat(len(left) // trace.examples)
        with full_precision(left.device):
            form = trace.grad_context.outer(owners, left, right)
        return Deferred((form,), (left.shape[1], right.shape[1]), grad_output)

    if wanted.weight:
        factors = grad_output, _flat(saved.rows)
        found["weight"] = of_matrix(*(factors[::-1] if ctx.is_transposed else factors))
    if wanted.bias and trace is None:
        found["bias"] = grad_output.sum(0)
    elif wanted.bias and trace is not None:
        dtype = torch.promote_types(grad_output.dtype, torch.float32)
        sums = grad_output.unflatten(0, (trace.examples, -1)).sum(1, dtype=dtype)
        found["bias"] = from_gradients(sums, grad_output)
    if wanted.down:
        found["down"] = of_matrix(grad_low, _flat(_adapter_input(saved)))
    if wanted.up and low is not None:
        found["up"] = of_matrix(grad_output, _flat(low))
    return Operands(*map(found.get, Operands._fields))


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


def _linear(layer: Any, rows: Tensor) -> Tensor | None:
    return _stepped(Operands(rows, layer.weight, layer.bias), 1.0, kind_of(layer) == _TRANSPOSED)


def _adapted(layer: Any, rows: Tensor) -> Tensor | None:
    if (name := _one_plain_adapter(layer)) is None:
        return None
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    given = Operands(rows, base.weight, base.bias, None, down.weight, up.weight)
    is_transposed = kind_of(base) == _TRANSPOSED
    return _stepped(given, layer.scaling[name], is_transposed, layer.lora_dropout[name])


def _one_plain_adapter(layer: Any) -> str | None:
    """Returns the adapter's name, if nothing is lost by not calling the layer's parts."""
    names = layer.active_adapters
    if layer.disable_adapters or layer.merged or layer.lora_variant or len(names) != 1:
        return None
    if (name := names[0]) not in layer.lora_A or not isinstance(layer.scaling[name], int | float):
        return None
    base, down, up = layer.base_layer, layer.lora_A[name], layer.lora_B[name]
    if kind_of(base) not in (_LINEAR, _TRANSPOSED) or not kind_of(down) == kind_of(up) == _LINEAR:
        return None
    dropout = layer.lora_dropout[name]
    if type(dropout) not in (nn.Identity, nn.Dropout) or getattr(dropout, "inplace", False):
        return None
    if not all(map(is_unpatched, (base, down, up, dropout))):
        return None
    return name if down.bias is None and up.bias is None else None


def _stepped(
    given: Operands, scale: float, is_transposed: bool, dropout: nn.Module | None = None
) -> Tensor | None:
    """Returns None for anything unusual, which the layer's own code then runs or refuses."""
    with torch_private.without_function_modes():
        if (dtype := _common_dtype(given, is_transposed)) is None:
            return None
    if dropout is not None and (dropped := dropout(given.rows)) is not given.rows:
        given = given._replace(dropped=dropped)
    with torch_private.without_function_modes():
        cast = (each if each is None or each.dtype == dtype else each.to(dtype) for each in given)
        return linear_step(Operands(*cast), scale, is_transposed)


def _common_dtype(given: Operands, is_transposed: bool) -> torch.dtype | None:
    """Returns what the products are computed in, for operands that `linear_step` takes."""
    if not type(F.linear) is type(torch.addmm) is BuiltinFunctionType:  # one has been replaced
        return None
    if given.down is not None and not given.down.requires_grad:  # its input need not be kept
        return None
    tensors = [each for each in given if each is not None]
    for each in tensors:
        if type(each) not in (Tensor, nn.Parameter) or each.layout is not torch.strided:
            return None
        if each.is_nested or not each.is_floating_point() or not each.numel():
            return None
    if given.rows is None or given.rows.ndim < 2 or given.weight.ndim != 2:
        return None
    width, height = given.weight.shape if is_transposed else given.weight.shape[::-1]
    if given.rows.shape[-1] != width or not (given.bias is None or given.bias.shape == (height,)):
        return None
    dtypes, device = {each.dtype for each in tensors}, given.rows.device.type
    if device not in ("cpu", "cuda"):
        return None
    if torch.is_autocast_enabled(device) and torch.float64 not in dtypes:
        # Its cache makes one copy of a trained weight, however often that is used.
        is_cached = torch.is_autocast_cache_enabled() and given.weight.requires_grad
        return None if is_cached else torch.get_autocast_dtype(device)
    return dtypes.pop() if len(dtypes) == 1 else None


LINEAR_LAYERS: Overrides = {_LINEAR: _linear, _TRANSPOSED: _linear, _ADAPTED: _adapted}
