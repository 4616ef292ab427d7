"""Finds every example's gradient in one forward and backward pass, and touches no `.grad`."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.batch import Batch, LossesOf, losses_and_metrics
from truetune.backend.graph import STRAY_BACKWARD, intercepting_gradients, other_leaves
from truetune.backend.parameters import (
    CollectiveDesyncError,
    describe,
    ending_the_job_on_error,
    is_sharded,
    unsharded_params,
)
from truetune.errors import PrivacyError
from truetune.gradients.class_weights import ClassWeights, OwnerFinder
from truetune.gradients.factored.forms import Dense, GradForms
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.kernels import TORCH_KERNELS, Kernels
from truetune.gradients.opaque import opaque
from truetune.gradients.reference import SPLIT_LOSS
from truetune.gradients.tracing.batch_pass import BatchPass, OnGradient
from truetune.gradients.tracing.deferred import CannotTrace, Deferred, from_rows
from truetune.gradients.tracing.dispatch_mode import TaintDispatchMode
from truetune.gradients.tracing.function_mode import TaintFunctionMode
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.taint import NO_OWNER, Mixed, PerExample, Taint, merge, rows
from truetune.gradients.tracing.unreduce_loss import split_loss

_NOT_ITS_OWN = FallbackReason("an example's class weight depends on the rest of the batch")


class TracedPass(BatchPass):
    """Call `run`; or enter, `own` the inputs, run the model, call `backward`, exit, `finish`."""

    def __init__(
        self, model: nn.Module, examples: int, state: ModelState, kernels: Kernels
    ) -> None:
        self.state, self.trace = state, TaintDispatchMode(model, state, examples, kernels)
        super().__init__(model, unsharded_params(model), examples, TracedClassWeights(self.trace))
        self.function_mode = TaintFunctionMode(self.trace)
        self._nodes: set[Any] = set()
        self._exits = ExitStack()
        self._used_stale_data = False
        self._stray_backward = False

    @property
    def reason(self) -> FallbackReason | None:
        return self.trace.reason

    def run(self, losses_of: LossesOf, batch: Batch, on_gradient: OnGradient | None = None) -> Self:
        model, self.on_gradient = self.model, on_gradient
        # One example has no factors to keep, so it meets the layers' own code.
        kernels = TORCH_KERNELS if self.trace.is_single_example else self.trace.kernels
        layers = kernels.override_layers(model)
        token = SPLIT_LOSS.set(partial(split_loss, self))
        try:
            with ending_the_job_on_error(model), torch.enable_grad(), layers, self:
                owned = {name: self.own(tensor) for name, tensor in batch.items()}
                losses, metrics = losses_and_metrics(losses_of(model, owned), self.examples)
                self.distrust_reads()
                self.backward(losses)
        except CollectiveDesyncError:
            raise
        except BaseException:
            self.state.restore()
            raise
        finally:
            SPLIT_LOSS.reset(token)
            self.on_gradient = None  # It may refer to this pass, and a cycle would hold memory.
        self.finish()
        half = self.trace.used_half_precision
        opaque(BatchPass.set_results, self, half, list(metrics), losses, *metrics.values())
        return self

    def __enter__(self) -> Self:
        self.parameters = unsharded_params(self.model)
        with ExitStack() as exits:
            self._nodes = exits.enter_context(intercepting_gradients(self.parameters, self._take))
            exits.enter_context(self.trace)
            exits.enter_context(self.function_mode)
            self._exits = exits.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()
        self._nodes.clear()
        self.used_half_precision = self.trace.used_half_precision

    def own(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """Copies `tensor`, and gives its slices along `axis` to the examples in equal runs."""
        with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
            copy = tensor.detach().clone(memory_format=torch.contiguous_format)
            each = 1 if self.trace.is_single_example else copy.shape[axis] // self.examples
            self.trace.taint_store.assign(copy, rows(axis, np.arange(self.examples).repeat(each)))
        return copy

    def backward(self, losses: Tensor, retain_graph: bool = False) -> None:
        """Backpropagate one loss an example, unless the trace has given up already."""
        with torch_private.without_function_modes():
            self._check_losses(losses)
            # The other ranks of a sharded model wait for this one in their backward pass.
            is_needless = self.reason is not None and not is_sharded(self.model)
            if is_needless or not losses.requires_grad:
                return
            self._intercept_other_leaves(losses)
            seed = self.own(torch.ones_like(losses))
        self.trace.in_backward = True
        try:
            # Nodes on a GPU would run on another thread, beside those on the CPU.
            one_thread = torch.autograd.set_multithreading_enabled(False)
            with one_thread, torch.autocast(losses.device.type, enabled=False):
                torch.autograd.backward(losses, seed, retain_graph=retain_graph)
        finally:
            self.trace.in_backward = False

    def finish(self) -> None:
        """Raise PrivacyError, with the model as it was, if the pass left or found data in it."""
        self.state.refuse_if_learned()
        if self._used_stale_data:
            raise self.state.refuse_memory()
        if self._stray_backward:
            self.state.restore()
            raise PrivacyError(STRAY_BACKWARD)

    def note_stale(self, taint: Taint) -> None:
        """Takes the taint of a loss or a gradient, which must owe nothing to an earlier batch."""
        self._used_stale_data |= isinstance(taint, Mixed) and taint.stale

    def _check_losses(self, losses: Tensor) -> None:
        taint = self.trace.taint_store.read(losses)
        self.note_stale(taint)
        if isinstance(taint, Mixed):
            self.trace.fall_back(taint.reason or FallbackReason(f"the loss {taint.problem}"))
        elif taint != rows(0, range(self.examples)):
            self.trace.fall_back(
                FallbackReason("the losses do not follow the examples one for one")
            )

    def distrust_reads(self) -> None:
        """No value may have reached Python so far: it could have chosen what comes next."""
        self._used_stale_data |= self.trace.read_stale_data
        if self.trace.first_read is not None:
            self.trace.fall_back(self.trace.first_read)

    def _intercept_other_leaves(self, losses: Tensor) -> None:
        """Keep unclipped gradients out of every `.grad`, and refuse weights that need one."""
        for node in other_leaves(losses, self._nodes):
            self._nodes.add(node)
            is_input = self.trace.taint_store.read(node.variable) is not None
            self._exits.enter_context(node.register_prehook(partial(_kept_if, is_input)))

    def _take(self, name: str, gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        self._stray_backward |= not self.trace.in_backward
        if gradients[0] is not None and self.reason is None:
            with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
                opaque(BatchPass.add_gradient, self, name, self._forms(name, gradients[0]))
        return (None,)

    def _forms(self, name: str, gradient: Tensor) -> GradForms:
        if isinstance(gradient, Deferred):
            return gradient.forms
        taint = self.trace.taint_store.read(gradient)
        self.note_stale(taint)
        if self.trace.is_single_example:
            return (Dense(gradient.detach().to_dense()[None]),)
        try:
            if isinstance(taint, Mixed):
                raise CannotTrace(taint.problem)
            if taint is not None and not taint.selected:
                return from_rows(gradient, taint, self.examples).forms
            if taint is not None or gradient.any():
                raise CannotTrace("comes from no one example's loss")
        except CannotTrace as problem:
            reason = taint.reason if isinstance(taint, Mixed) else None
            reason = reason or FallbackReason(f"its gradient {problem}")
            if not reason.module:
                owner, _, attribute = name.rpartition(".")
                module = describe(owner, self.model.get_submodule(owner))
                reason = replace(reason, module=f"`{attribute}` of {module}")
            self.trace.fall_back(reason)
        return ()


def _kept_if(is_input: bool, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None]:
    """An example's own input keeps its gradient, as adversarial training needs."""
    return (gradients[0] if is_input and not isinstance(gradients[0], Deferred) else None,)


class TracedClassWeights(ClassWeights):
    """Finds each example's share, where taints say whose each target is."""

    def __init__(self, trace: TaintDispatchMode) -> None:
        super().__init__(trace.examples)
        self._trace = trace

    def count_pending(self, change: int) -> None:
        opaque(ClassWeights.count_pending, self, change)

    def add_maxima(self, maxima: Tensor) -> None:
        opaque(ClassWeights.add_maxima, self, maxima)

    def _backward_scale(self) -> float | None:
        return 1.0 if self._trace.in_backward else None

    def _owner_finder(self, loss: Tensor, class_weights: Tensor) -> OwnerFinder:
        if self._trace.is_single_example:
            return super()._owner_finder(loss, class_weights)
        if self._trace.taint_store.read(class_weights) is not None:
            self._trace.fall_back(_NOT_ITS_OWN)
        return partial(self._owners, self._trace.taint_store.read(loss))

    def _owners(self, of_loss: Taint, gradient: Tensor, targets: Tensor) -> Tensor | None:
        taint = merge(of_loss, self._trace.taint_store.read(gradient))
        if not isinstance(taint, PerExample) or NO_OWNER in taint.owners:
            reason = taint.reason if isinstance(taint, Mixed) else None
            self._trace.fall_back(reason or _NOT_ITS_OWN)
            return None
        shape = [-1 if axis == taint.axis else 1 for axis in range(targets.ndim)]
        owners = torch.tensor(taint.owners, device=targets.device).long()
        return owners.view(shape).expand(targets.shape)
