"""Finds class weights in a traced pass, where taints say whose each target is."""

from functools import partial

import torch
from torch import Tensor

from truetune.gradients.class_weights import ClassWeights, OwnerFinder
from truetune.gradients.fallback_reason import FallbackReason
from truetune.gradients.tracing.dispatch_mode import TaintDispatchMode
from truetune.gradients.tracing.taint import NO_OWNER, Mixed, PerExample, Taint, merge

_NOT_ITS_OWN = FallbackReason("an example's class weight depends on the rest of the batch")


class TracedClassWeights(ClassWeights):
    def __init__(self, trace: TaintDispatchMode) -> None:
        super().__init__(trace.examples)
        self._trace = trace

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
