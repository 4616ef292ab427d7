"""Does a change that follows a read hold data? A made-up example decides.

Spectral norm after an `assert` holds none, and a running `x.max().item()` does, but no mark tells
them apart. What equals the change that an example of constants makes is free of data.
"""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from truetune.errors import PrivacyError
from truetune.gradients.batch import Batch, LossesOf, pick, size_of
from truetune.gradients.causes import Cause
from truetune.gradients.comparing import rehearsal
from truetune.gradients.gathered import OutOfStep
from truetune.gradients.passes import run_pass
from truetune.gradients.state import (
    ABSENT,
    MayHaveLearned,
    ModelState,
    Slot,
    learned,
    remembered,
    same_value,
)

Changes = dict[Slot, Any]

# Attributes that were seen to hold data and to leave the losses alone, such as a logged number.
_ONLY_LOGGED: WeakKeyDictionary[nn.Module, set[tuple[str, str]]] = WeakKeyDictionary()


def state_that_settles(
    doubt: MayHaveLearned, model: nn.Module, losses_of: LossesOf, batch: Batch
) -> ModelState:
    """A state for the loop that lets the model change only as it does without any data."""
    made_up, expected = _made_up_example(doubt, model, losses_of, batch)
    differing = _differing(doubt.changes, expected)
    names = {(slot.owner, slot.name) for slot in differing}
    harmless = _ONLY_LOGGED.setdefault(model, set())
    if all(slot.is_attribute for slot in differing) and not names <= harmless:
        if _carries_over(model, losses_of, batch, made_up):
            raise PrivacyError(remembered(differing[0]))
        harmless.update(names if size_of(batch) > 1 else ())
    return _Compared(model, expected)


class _Compared(ModelState):
    def __init__(self, model: nn.Module, expected: Changes) -> None:
        super().__init__(model, doubts_attributes=True)
        self._expected = expected

    def _judge_changes_since_read(self, before: dict[Slot, Any]) -> None:
        for slot in _differing(self.changes(), self._expected):
            if not slot.is_attribute:
                self.restore()
                raise PrivacyError(learned(slot))
            self.restore(attributes_of=slot.module)
            warnings.warn(
                f"{slot} stores a value of the data in `{slot.name}`, so its plain attributes are "
                "put back after each pass. Return the value from losses_of as a metric instead.",
                stacklevel=1,
            )


class _Trusting(ModelState):
    def note_read(self, cause: Cause | None = None) -> None:
        """Nothing is doubted, as whatever these passes change is put back."""


def _differing(found: Changes, expected: Changes) -> list[Slot]:
    return [
        slot
        for slot in found | expected
        if not same_value(found.get(slot, ABSENT), expected.get(slot, ABSENT))
    ]


def _made_up_example(
    doubt: MayHaveLearned, model: nn.Module, losses_of: LossesOf, batch: Batch
) -> tuple[Batch, Changes]:
    for constant in (1, 0):
        example = {name: torch.full_like(values[:1], constant) for name, values in batch.items()}
        try:
            return example, _in_a_row(model, losses_of, example)[1]
        except (PrivacyError, OutOfStep):
            raise
        except Exception:  # the model may well reject such an example
            continue
    raise doubt


def _carries_over(model: nn.Module, losses_of: LossesOf, batch: Batch, made_up: Batch) -> bool:
    """Whether an example's loss depends on the example that ran before it."""
    first, last = pick(batch, [0]), pick(batch, [-1])
    for earlier, later in ((first, last), (last, first)):
        after_data, _ = _in_a_row(model, losses_of, earlier, later)
        after_none, _ = _in_a_row(model, losses_of, made_up, later)
        if not torch.allclose(after_data, after_none, rtol=1e-6, atol=0, equal_nan=True):
            return True
    return False


def _in_a_row(model: nn.Module, losses_of: LossesOf, *examples: Batch) -> tuple[Tensor, Changes]:
    """The last example's loss and what they all changed. The model is left as it was."""
    state = _Trusting(model, doubts_attributes=True)
    with rehearsal(model):
        try:
            losses = [run_pass(model, losses_of, example, state).losses for example in examples]
            return losses[-1], state.changes()
        finally:
            state.restore(kept_data_too=True)
