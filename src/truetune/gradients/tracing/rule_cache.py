"""A call that repeats an earlier one of the same pass gets the same marks, without the rules.

Layers repeat, so most calls do. That is sound only where the marks follow from the *form* of the
call: the operator, its other arguments, and each tensor's owners, shape, strides, offset and dtype.
A rule or a sum says so with `by_form=True`. Anything out of the ordinary has no form, and so takes
the trace's general path every time.
"""

from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from truetune.gradients.tracing.allowlist import ROUTING
from truetune.gradients.tracing.grad_rules.registry import DECLINE_BY_FORM, GRAD_RULES
from truetune.gradients.tracing.op_call import OpInfo
from truetune.gradients.tracing.taint_rules.registry import rule_for
from truetune.gradients.tracing.taint_store import Form, TaintStore

_CONSTANTS = frozenset(
    {int, float, bool, str, type(None)}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format}
)


@cache
def is_decided_by_form(facts: OpInfo) -> bool:
    """Whether the trace does nothing for this operator but mark new tensors, by form alone."""
    entry = rule_for(facts.op)
    if entry is None or not entry.cacheable or facts.op in ROUTING:
        return False
    if facts.written or facts.is_batch_norm or facts.allocates or facts.reveals_values:
        return False
    return facts.name not in GRAD_RULES or facts.name in DECLINE_BY_FORM


class RuleCache:
    """The forms that outputs got, for each form of call. `inputs` are a call's storages."""

    def __init__(self, ownership: TaintStore) -> None:
        self._ownership = ownership
        self.outputs: dict[Hashable, list[Form]] = {}

    def forms_of(self, values: Iterable[Any], inputs: list[Any]) -> tuple[Any, ...] | None:
        """The form of each argument, or None if one has none. Adds their storages to `inputs`."""
        forms: list[Any] = []
        for value in values:
            form: Any
            if type(value) in _CONSTANTS:
                forms.append(value)
                continue
            if isinstance(value, Tensor):
                form = self._ownership.form_of(value, inputs)
            else:
                form = self.forms_of(value, inputs) if isinstance(value, (list, tuple)) else None
            if form is None:
                return None
            forms.append(form)
        return tuple(forms)

    def note(self, key: Hashable, result: Any, inputs: list[Any]) -> None:
        """Remember how the general path marked `result`, if that is all new and ordinary."""
        forms = []
        for output in result if type(result) is tuple else (result,):
            form = self._ownership.form_of(output, inputs) if type(output) is Tensor else None
            if form is None or inputs.count(inputs[-1]) > 1:
                return
            forms.append(form)
        self.outputs[key] = forms

    def follow(self, forms: list[Form], result: Any, inputs: list[Any]) -> bool:
        """Mark `result` as its precedent was. False if it is laid out otherwise, or is not new."""
        adopt = self._ownership.adopt
        if len(forms) == 1:
            return type(result) is Tensor and adopt(result, forms[0], inputs)
        if type(result) is not tuple or len(result) != len(forms):
            return False
        pairs = zip(result, forms, strict=True)
        return all(type(output) is Tensor and adopt(output, form, inputs) for output, form in pairs)
