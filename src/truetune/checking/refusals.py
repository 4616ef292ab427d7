"""Refuses a model whose faults no way of running can put right."""

import numpy as np
from torch import Tensor

from truetune.gradients.state.snapshot import Snapshot
from truetune.gradients.verification.trials import Findings


def refusal(findings: Findings, before_trials: Snapshot) -> str | None:
    """Says why this model must not be trained privately, with the remedy. None if it may be."""
    if not findings.repeatable:
        for slot, value in before_trials.changes().items():
            holds_values = isinstance(value, float | Tensor | np.ndarray | np.floating)
            if holds_values and slot.is_attribute and before_trials.holds(slot):
                return (
                    f"`{slot.name}` of {slot} changes as the model runs, and the same example then "
                    "gives another gradient. Data kept in this way is neither clipped nor noised, "
                    "so no epsilon would hold. Make it a constant, or compute it from each example "
                    "alone."
                )
    if findings.influence is None:
        return None
    place = findings.fallback or "The model or its loss uses the batch's size or order"
    return (
        f"{place}. Examples influence one another: {findings.influence}. Clipping needs each "
        "example's own gradient, and alone it would learn something else. Compute this from each "
        "example alone."
    )
