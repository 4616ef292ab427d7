"""A call that repeats an earlier one of the same pass gets the same taints, without the rules.

Layers repeat, so most calls do. That is sound only where the taints follow from the *signature* of
the call: the operator, its other arguments, and each tensor's owners, shape, strides, offset and
dtype. A rule says so with `cacheable=True`. Anything out of the ordinary has no signature, and so
takes the trace's general path every time.
"""

from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truetune.gradients.tracing.allowlist import ROUTING
from truetune.gradients.tracing.grad_rules import CACHEABLE_GRAD_RULES, GRAD_RULES
from truetune.gradients.tracing.op_call import OpInfo
from truetune.gradients.tracing.taint_rules.registry import rule_for
from truetune.gradients.tracing.taint_store import Signature, TaintStore

_CONSTANTS = frozenset(
    {int, float, bool, str, type(None)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)


@cache
def is_cacheable(info: OpInfo) -> bool:
    """Tells whether the trace only taints this operator's new tensors, by signature alone."""
    entry = rule_for(info.op)
    if entry is None or not entry.cacheable or info.op in ROUTING:
        return False
    if info.written or info.is_batch_norm or info.allocates or info.reveals_values:
        return False
    return info.name not in GRAD_RULES or info.name in CACHEABLE_GRAD_RULES


class RuleCache:
    """Maps a call's signature to those of its outputs. `inputs` are the call's storages."""

    def __init__(self, taint_store: TaintStore) -> None:
        self._taint_store = taint_store
        self.outputs: dict[Hashable, list[Signature]] = {}

    def signatures_of(self, values: Iterable[Any], inputs: list[Any]) -> tuple[Any, ...] | None:
        """Returns the arguments' signatures, if all have one. Adds their storages to `inputs`."""
        signatures: list[Any] = []
        for value in values:
            signature: Any
            if type(value) in _CONSTANTS:
                signatures.append(value)
                continue
            if isinstance(value, Tensor):
                signature = self._taint_store.signature_of(value, inputs)
            elif isinstance(value, (list, tuple)):
                signature = self.signatures_of(value, inputs)
            else:
                return None
            if signature is None:
                return None
            signatures.append(signature)
        return tuple(signatures)

    def note(self, key: Hashable, result: Any, inputs: list[Any]) -> None:
        """Remember how the general path tainted `result`, if that is all new and ordinary."""
        signatures = []
        for output in result if type(result) is tuple else (result,):
            if type(output) is not Tensor:
                return
            signature = self._taint_store.signature_of(output, inputs)
            if signature is None or inputs.count(inputs[-1]) > 1:
                return
            signatures.append(signature)
        self.outputs[key] = signatures

    def follow(self, signatures: list[Signature], result: Any, inputs: list[Any]) -> bool:
        """Taint `result` as the earlier one. Returns False if it lies otherwise or is not new."""
        adopt = self._taint_store.adopt
        if len(signatures) == 1:
            return type(result) is Tensor and adopt(result, signatures[0], inputs)
        if type(result) is not tuple or len(result) != len(signatures):
            return False
        pairs = zip(result, signatures, strict=True)
        return all(type(output) is Tensor and adopt(output, own, inputs) for output, own in pairs)
