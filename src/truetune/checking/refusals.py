"""The findings that no way of running can put right."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from truetune.backend.parameters import describe
from truetune.gradients.verification.trials import Findings


class Attributes:
    """The numbers that modules keep as plain Python attributes, where no mark follows data."""

    def __init__(self, model: nn.Module) -> None:
        self._before = [
            (owner, module, name, value)
            for owner, module in model.named_modules()
            for name, value in vars(module).items()
            if value is None or isinstance(value, int | float | Tensor | np.ndarray | np.number)
        ]

    def put_back(self) -> list[str]:
        """Undo every rebinding, and name the ones that hold more than a count or a flag."""
        changed = []
        for owner, module, name, old in self._before:
            new: Any = vars(module).get(name, old)
            if new is not old and name != "training":
                vars(module)[name] = old
                if isinstance(new, float | Tensor | np.ndarray | np.floating):
                    changed.append(f"`{name}` of {describe(owner, module)}")
        return changed


def refusal(findings: Findings, changed_attributes: list[str]) -> str | None:
    """Why this model must not be trained privately, with the remedy; None if it may be."""
    if not findings.repeatable and changed_attributes:
        return (
            f"{changed_attributes[0]} changes as the model runs, and the same example then gives "
            "another gradient. Data kept in this way is neither clipped nor noised, so no epsilon "
            "would hold. Make it a constant, or compute it from each example alone."
        )
    if findings.influence is None:
        return None
    place = findings.unproved or "The model or its loss uses the batch's size or order"
    return (
        f"{place}. Examples influence one another: {findings.influence}. Clipping needs each "
        "example's own gradient, and alone it would learn something else. Compute this from each "
        "example alone."
    )
