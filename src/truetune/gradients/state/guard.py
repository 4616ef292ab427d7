"""Keeps the reference's examples from writing their data into the model.

A change to the model is free of data if an example of constants makes the same change. Spectral
norm's step is such a change, and BatchNorm's running mean is not.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truetune.backend import torch_private
from truetune.backend.batch import Batch, LossesOf, pick, size_of
from truetune.backend.parameters import CollectiveDesyncError
from truetune.backend.rng import RandomState
from truetune.errors import PrivacyError
from truetune.gradients.reference import ExamplePass, discard, run_reference
from truetune.gradients.state.messages import (
    OUTSIDE_STATE,
    buffer_leak_message,
    carried_state_message,
    logged_value_message,
)
from truetune.gradients.state.snapshot import ABSENT, Changes, Slot, Snapshot, same_value

_NUMBERS = (int, float, np.generic, np.ndarray)


class StateGuard:
    """Every example meets the model as it was at the start, and none leaves its data in it.

    `run` raises PrivacyError for a model that learns from data outside its gradients. After
    `advance`, the model has changed once, as an example of constants changes it.
    """

    def __init__(
        self, model: nn.Module, losses_of: LossesOf, batch: Batch, only_logged: set[tuple[str, str]]
    ) -> None:
        """`only_logged` names the attributes that hold data but were seen to leave losses alone.

        They are put back without another trial. The guard adds to the set, for the next batch.
        """
        self._model, self._losses_of, self._batch = model, losses_of, batch
        self.snapshot = Snapshot(model)
        self._only_logged, self._logged = only_logged, set(only_logged)
        self._first: Changes | None = None  # what the first example changed
        self._expected: Changes | None = None  # what the constants change
        self._advanced: Snapshot | None = None  # the model after the constants
        self._put_back: set[Slot] = set()
        self._constants: Batch | None = None  # None if the model rejects them

    def run(self, rows: Sequence[int], keeps_gradients: bool = True) -> ExamplePass:
        """Takes the pass on these rows of the batch, and leaves the model as it was."""
        example, generators = pick(self._batch, rows), RandomState(self._model)
        with self.snapshot.watching():
            result = run_reference(
                self._model, self._losses_of, example, None if keeps_gradients else discard
            )
        changes = self.snapshot.changes()
        self.snapshot.restore()
        self._put_back.update(slot for slot in changes if self._is_logged(slot))
        changes = {slot: value for slot, value in changes.items() if not self._is_logged(slot)}
        self._first = changes if self._first is None else self._first
        if self._differing(changes):
            afterwards = RandomState(self._model)
            self._judge(changes, rows, generators)
            afterwards.restore()
        return result

    def start_again(self) -> None:
        """Put the model back after a pass that failed, and forget what the examples changed."""
        self.snapshot.restore()
        self._first = self._expected = self._advanced = None

    def advance(self) -> None:
        if self._advanced is not None:
            self._advanced.restore()
            self.snapshot.restore(only=self._put_back)

    def refuse_outside_state(self) -> None:
        """Raise PrivacyError if an example's loss follows state that the snapshot does not hold."""
        first, last = pick(self._batch, [0]), pick(self._batch, [-1])
        generators, losses = RandomState(self._model), []
        for example in (first, last, first):
            losses.append(self._losses_after([example], generators))
        generators.restore()
        if losses[0] is not None and not nearly_equal(losses[0], losses[2]):
            raise PrivacyError(OUTSIDE_STATE)

    def _is_logged(self, slot: Slot) -> bool:
        return (slot.owner, slot.name) in self._logged

    def _differing(self, changes: Changes) -> list[Slot]:
        expected, first = self._expected or {}, self._first or {}
        return [
            slot
            for slot in changes | expected
            if not self._is_logged(slot)
            and (
                slot not in first
                or not same_value(changes.get(slot, ABSENT), expected.get(slot, ABSENT))
            )
        ]

    def _judge(self, changes: Changes, rows: Sequence[int], generators: RandomState) -> None:
        """The constants get the example's own random draws, which hold no data either."""
        for slot in changes:
            if getattr(slot.module, "max_norm", None) is not None and not slot.is_attribute:
                raise PrivacyError(buffer_leak_message(slot))
        self._run_constants(pick(self._batch, rows), generators)
        differing = self._differing(changes)
        for slot in differing:
            if not slot.is_attribute:
                raise PrivacyError(buffer_leak_message(slot))
        if not differing:
            return
        if self._carries_over(rows, generators):
            raise PrivacyError(carried_state_message(differing[0]))
        for slot in differing:
            self._note_logged(slot, changes.get(slot, ABSENT))

    def _run_constants(self, example: Batch, generators: RandomState) -> None:
        """What they change before an error counts too, as a loss may well reject such targets."""
        self._constants, self._expected = None, None
        for constant in (1, 0):
            constants = {name: torch.full_like(each, constant) for name, each in example.items()}
            has_run = self._losses_after([constants], generators, restores=False) is not None
            if has_run or self._expected is None:
                self._expected, self._advanced = self.snapshot.changes(), self.snapshot.later()
            self.snapshot.restore()
            if has_run:
                self._constants = constants
                return

    def _carries_over(self, rows: Sequence[int], generators: RandomState) -> bool:
        """Tells whether an example's loss depends on the example that ran before it."""
        examples = [pick(self._batch, rows), pick(self._batch, [row - 1 for row in rows])]
        earlier = examples if self._constants is None else [*examples, self._constants]
        for later in examples:
            first, *others = (self._losses_after([each, later], generators) for each in earlier)
            if first is None or not all(nearly_equal(first, each) for each in others):
                return True
        return False

    def _losses_after(
        self, examples: Sequence[Batch], generators: RandomState, restores: bool = True
    ) -> Tensor | None:
        """Runs the examples in turn and returns the last one's losses, or None if one fails."""
        try:
            for example in examples:
                generators.restore()
                with self.snapshot.watching():
                    losses = run_reference(self._model, self._losses_of, example, discard).losses
        except (PrivacyError, CollectiveDesyncError, torch.OutOfMemoryError):
            raise
        except Exception:
            return None
        finally:
            if restores:
                self.snapshot.restore()
        return losses

    def _note_logged(self, slot: Slot, value: Any) -> None:
        """Objects that cannot be compared keep what the constants made of them."""
        leaves = torch_private.tree_leaves(value)
        self._logged.add((slot.owner, slot.name))
        holds_numbers = any(isinstance(leaf, _NUMBERS) for leaf in leaves)
        if not holds_numbers and not any(isinstance(leaf, Tensor) for leaf in leaves):
            return
        self._put_back.add(slot)
        if size_of(self._batch) > 1:  # One example has no other to be tried after.
            self._only_logged.add((slot.owner, slot.name))
        if holds_numbers:
            warnings.warn(logged_value_message(slot), stacklevel=1)


def nearly_equal(first: Tensor, second: Tensor | None) -> bool:
    tolerance = 1e-6 if first.is_cpu else 1e-2  # Some of a GPU's kernels add in any order.
    return second is not None and torch.allclose(first, second, tolerance, 0, equal_nan=True)
