"""Follows the examples of a batch through every operator, forward and backward.

The trace never raises inside a pass. It records why it gave up and lets the pass finish, still
watching for data that is written into the model. With one example there is nothing to keep apart,
so every operator runs unchanged and only that watch remains.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.precision import full_precision
from truetune.backend.views import storage_of
from truetune.gradients.fallback_reason import FallbackReason, caller, is_called_from, reason_here
from truetune.gradients.fixed_shapes import grouped_product, shapes_are_fixed
from truetune.gradients.kernels import Kernels
from truetune.gradients.tracing import allowlist, deferred
from truetune.gradients.tracing.deferred import CannotTrace, Deferred
from truetune.gradients.tracing.grad_rules import GRAD_RULES, GradContext
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.op_call import Call, Operand, OpInfo, op_info
from truetune.gradients.tracing.rule_cache import RuleCache, is_cacheable
from truetune.gradients.tracing.taint import (
    STALE,
    Mixed,
    PerExample,
    Taint,
    equal_runs,
    merge,
    rows,
)
from truetune.gradients.tracing.taint_rules import taint_of
from truetune.gradients.tracing.taint_rules.indexing import masks_of_data
from truetune.gradients.tracing.taint_store import TaintStore, is_among

aten = torch.ops.aten
TRUE_VALUE = object()
_BY_POSITION = Mixed("writes by position among rows that a mask selected")
_GROUPED_PRODUCTS = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")


class TaintDispatchMode(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(
        self, model: nn.Module, state: ModelState, examples: int, kernels: Kernels
    ) -> None:
        super().__init__()
        self.model, self.state, self.examples, self.kernels = model, state, examples, kernels
        self.taint_store = TaintStore()
        self.reason: FallbackReason | None = None  # why the trace first gave up
        self.first_read: FallbackReason | None = None  # where data first reached Python
        self.read_stale_data = False
        self.in_backward = False
        self.only_validating = False
        self.used_half_precision = False
        self.grad_context = GradContext(self.taint_store, examples, kernels)
        self._rule_cache = RuleCache(self.taint_store)

    @property
    def is_single_example(self) -> bool:
        return self.examples == 1

    def fall_back(self, reason: FallbackReason) -> None:
        if self.reason is None and not self.is_single_example:
            self.reason = reason

    def equal_runs_of(
        self, data: Sequence[Tensor], weights: Sequence[Tensor | None]
    ) -> PerExample | None:
        """Returns the taint of `data`, if examples own equal runs of it and none of `weights`."""
        read = self.taint_store.read
        runs = equal_runs(self.examples, max(len(data[0]) // self.examples, 1))
        if any(read(each) != runs for each in data):
            return None
        return runs if all(each is None or read(each) is None for each in weights) else None

    def on_read(self, operator: str, tensors: list[Tensor]) -> Any:
        """Values are about to reach Python. Returns a stand-in, or TRUE_VALUE."""
        taints = [taint for taint in map(self.taint_store.read, tensors) if taint is not None]
        if not taints or self.only_validating:
            return TRUE_VALUE
        site = caller()
        if site in allowlist.GENERAL_PATH:
            return TRUE_VALUE if self.is_single_example else allowlist.GENERAL_PATH[site]
        if site not in allowlist.ONLY_VALIDATES:
            self.note_read(operator, taints)
        return TRUE_VALUE

    def on_size_read(self, operator: str, tensors: list[Tensor]) -> None:
        """A shape that may depend on the data is about to reach Python. Nothing can stand in."""
        if not self.only_validating and caller() not in allowlist.ONLY_VALIDATES:
            taints = [self.taint_store.read_size(tensor) for tensor in tensors]
            # Every layer reads shapes. What mixed the tensor is the better thing to report.
            origin = next((taint.reason for taint in taints if isinstance(taint, Mixed)), None)
            self.note_read(operator, taints, origin)

    def note_read(
        self, operator: str, taints: list[Any], origin: FallbackReason | None = None
    ) -> None:
        self.read_stale_data |= any(isinstance(taint, Mixed) and taint.stale for taint in taints)
        if not self.is_single_example and self.first_read is None:
            problem = "lets values of the batch reach Python, as a number or a shape"
            self.first_read = origin or reason_here(problem, operator, self.state.names)
        self.state.note_read(self.first_read)
        if self.first_read is not None and self.in_backward:
            self.fall_back(self.first_read)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_function_modes():
            if not isinstance(op, torch_private.OpOverload):
                return self._higher_order(op, args, kwargs)
            if Deferred in types:
                return self._on_placeholders(Call(op, args, kwargs))
            info = op_info(op)
            if info.is_composite:
                # Inference mode skips autograd, and `reshape` or `to` would pass for views.
                with self:
                    return torch_private.decomposed(op, args, kwargs)
            if info.is_view and getattr(args[0], "layout", torch.strided) is torch.strided:
                return info.entry_point(*args, **kwargs)
            if not types and self.first_read is None and is_cacheable(info):
                return self._through_cache(info, args, kwargs)
            return self._on_tensors(Call(op, args, kwargs))

    def _through_cache(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        cache = self._rule_cache
        inputs: list[Any] = []
        signatures = cache.signatures_of((*args, *kwargs.items()) if kwargs else args, inputs)
        key = info, signatures, self.in_backward and self.defers_sums()
        if (outputs := cache.outputs.get(key)) is None:
            reason = self.reason
            result = self._on_tensors(Call(info.op, args, kwargs))
            if signatures is not None and self.reason is reason:
                cache.note(key, result, inputs)
            return result
        result = self._run(info, args, kwargs)
        if not cache.follow(outputs, result, inputs):
            call = Call(info.op, args, kwargs)
            self._taint_results(call, self._operands(call), [], result)
        return result

    def _run(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            if kwargs:
                return info.entry_point(*args, **kwargs)
            if info.name in _GROUPED_PRODUCTS and shapes_are_fixed():
                is_by_expert = [getattr(each, "ndim", None) for each in args] == [2, 3, 1]
                if is_by_expert:  # rows, their experts' weights, and where each expert's rows end
                    return grouped_product(self.kernels, *args)
            return self.kernels.operators.get(info.op, info.entry_point)(*args)
        except Exception:  # code that catches this learns something of the whole batch
            operands = self._operands(Call(info.op, args, kwargs))
            self.on_read(info.name, [operand.tensor for operand in operands])
            raise

    def _on_tensors(self, call: Call) -> Any:
        operands, written = self._operands(call), call.written()
        for _, tensor in written:
            self.state.before_write(tensor)
            if self.taint_store.is_frozen(tensor):
                self._fall_back_at(
                    call, "overwrites a tensor that a weight's gradient is made from"
                )
        if operands and (answer := self._stand_in(call, operands)) is not TRUE_VALUE:
            return answer
        result = self._deferred_sum(call) if operands and self.defers_sums() else None
        if isinstance(result, Deferred) and not written:
            return result
        if result is None:
            result = self._run(call.info, call.args, call.kwargs)
        if operands or written or call.info.allocates:
            self._taint_results(call, operands, written, result)
        return result

    def _operands(self, call: Call) -> list[Operand]:
        found = []
        for name, position, tensor in call.tensors:
            if name in call.info.unread:
                taint = self.taint_store.read_size(tensor) if call.info.shaped_like_self else None
            elif name == "self" and allowlist.undoes_a_sort(call):
                continue
            else:
                taint = self.taint_store.read(tensor)
            if taint is not None:
                self.state.met_stale_data |= taint is STALE
                found.append(Operand(name, position, tensor, taint))
                self.used_half_precision |= tensor.dtype in (torch.bfloat16, torch.float16)
        return found

    def _stand_in(self, call: Call, operands: list[Operand]) -> Any:
        if call.info.reveals_values:
            return self.on_read(call.info.name, [operand.tensor for operand in operands])
        if call.info.name == "aten.index.Tensor" and (masks := masks_of_data(call)):
            taints = [self.taint_store.read(mask) for mask in masks]
            if not all(isinstance(each, PerExample) and each.axis is not None for each in taints):
                self.note_read(call.info.name, taints)
            elif shapes_are_fixed():
                if caller() not in allowlist.ONLY_VALIDATES:
                    self._fall_back_at(
                        call, "makes a shape, and so a rounding, depend on the batch"
                    )
            elif min(int(mask.sum()) for mask in masks) < 2:
                # A single row would be broadcast, and none would carry no taint.
                self._fall_back_at(call, "selects fewer than two rows", recurs=False)
        return TRUE_VALUE

    def defers_sums(self) -> bool:
        # Checkpointing recomputes its forward pass inside the backward one, with gradients on.
        if not self.in_backward or torch.is_grad_enabled():
            return False
        return self.reason is None and not self.is_single_example

    def _deferred_sum(self, call: Call) -> Any:
        defer = GRAD_RULES.get(call.info.name)
        if defer is None:
            return None
        try:
            with full_precision(call.device):
                return defer(call, self.grad_context)
        except CannotTrace as problem:
            self._fall_back_at(call, str(problem))
            return None

    def _on_placeholders(self, call: Call) -> Any:
        try:
            if self.reason is None and self.in_backward and not self.is_single_example:
                return deferred.apply(self._with_shares(call), self.examples)
        except CannotTrace as problem:
            self._fall_back_at(call, str(problem))
        arguments = torch_private.tree_map_only(Deferred, self._zeros, (call.args, call.kwargs))
        return self._on_tensors(Call(call.op, *arguments))

    def _zeros(self, placeholder: Deferred) -> Tensor:
        """Returns a stand-in that lets the pass finish, and still counts as data."""
        zeros = torch.zeros(placeholder.shape, dtype=placeholder.dtype, device=placeholder.device)
        ours = self.in_backward and self.reason is not None
        self.taint_store.assign(zeros, Mixed("sums over examples", self.reason) if ours else STALE)
        return zeros

    def _with_shares(self, call: Call) -> Call:
        """Turns the call's tainted operands into placeholders too. Only a join may have any."""
        if all(isinstance(tensor, Deferred) for _, _, tensor in call.tensors):
            return call

        def as_shares(tensor: Tensor) -> Tensor:
            taint = None if isinstance(tensor, Deferred) else self.taint_store.read(tensor)
            if isinstance(taint, Mixed) and taint.reason is not None:
                self.fall_back(taint.reason)
            if taint is None:
                return tensor
            joins = call.op in (aten.add.Tensor, aten.cat.default, aten.stack.default)
            if not joins or isinstance(taint, Mixed) or taint.selected:
                raise CannotTrace("combines a sum over examples with their data")
            return deferred.from_rows(tensor, taint, self.examples)

        args, kwargs = torch_private.tree_map_only(Tensor, as_shares, (call.args, call.kwargs))
        return Call(call.op, args, kwargs)

    def _taint_results(
        self, call: Call, operands: list[Operand], written: list[tuple[str, Tensor]], result: Any
    ) -> None:
        targets = [storage_of(tensor) for _, tensor in written]
        # All taints are worked out first, since rules read the taints of what is being overwritten.
        fresh = [
            (output, self._taint(call, operands, output, index))
            for index, output in enumerate(_outputs(result))
            if isinstance(output, Tensor)
            and not isinstance(output, Deferred)
            and output.numel()
            and not (targets and is_among(output, targets))
        ]
        changed = [
            (name, tensor, self._taint(call, operands, tensor, 0)) for name, tensor in written
        ]
        for name, tensor, taint in changed:
            replaces = name in call.info.unread
            if replaces:  # the values are new, but not their number
                taint = merge(taint, self.taint_store.read_size(tensor))
            self.taint_store.overwrite(tensor, taint, replaces)
        for output, taint in fresh:
            # FSDP2's buffers are filled by collectives, with nothing but weights.
            if call.info.allocates and not is_called_from("torch.distributed.fsdp."):
                self.taint_store.assign_unwritten(output, taint)
            elif taint is None:
                continue
            elif is_among(output, [storage_of(tensor) for _, _, tensor in call.tensors]):
                self.taint_store.overwrite(output, taint, replaces=False)  # an undeclared alias
            else:
                self.taint_store.assign(output, taint)

    def _taint(self, call: Call, operands: list[Operand], output: Tensor, index: int) -> Taint:
        if not operands:
            return None
        taint: Taint
        if self.is_single_example:
            taint = None
            for operand in operands:
                taint = merge(taint, operand.taint)
            # No rule has placed an operand's axis, and the output may not even have it.
            return rows(None, [0]) if isinstance(taint, PerExample) else taint
        if allowlist.routes_to_experts(call, operands[0]):
            return allowlist.after_routing(call, operands[0])
        taint = taint_of(call, operands, output, index)
        is_selected = isinstance(taint, PerExample) and taint.selected
        if is_selected and allowlist.indexes_selected_rows(call, operands[0]):
            taint = _BY_POSITION
        if self.first_read is not None and not self.in_backward:
            return merge(Mixed(self.first_read.problem, self.first_read), taint)
        if isinstance(taint, Mixed) and taint.reason is None:
            reason = reason_here(taint.problem, call.info.name, self.state.names)
            return taint._replace(reason=reason)
        return taint

    def _higher_order(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Taints the result of an operator that runs unseen code, such as flex attention."""
        result = op(*args, **kwargs)
        problem = "runs code that the trace cannot see"
        taint: Taint = Mixed(problem, reason_here(problem, str(op), self.state.names))
        for tensor in torch_private.tensors_in((args, kwargs)):
            taint = merge(taint, self.taint_store.read(tensor))
        for output in torch_private.tensors_in(result):
            self.taint_store.assign(output, taint)
        return result

    def _fall_back_at(self, call: Call, problem: str, recurs: bool = True) -> None:
        if self.reason is None:
            self.fall_back(reason_here(problem, call.info.name, self.state.names, recurs))


def running_trace() -> TaintDispatchMode | None:
    modes = torch_private.dispatch_modes()
    return next((mode for mode in modes if isinstance(mode, TaintDispatchMode)), None)


def _outputs(result: Any) -> Sequence[Any]:
    if isinstance(result, Tensor):
        return (result,)
    is_flat = type(result) is tuple and all(r is None or isinstance(r, Tensor) for r in result)
    return result if is_flat else torch_private.tree_leaves(result)
