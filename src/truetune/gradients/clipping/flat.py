"""Clipping within a budget of memory.

Every example's gradient has to be kept until all norms are known, which would undo activation
checkpointing. What does not fit gives up its norms and is dropped; a second pass then adds it.
"""

from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf
from truetune.backend.parameters import unsharded_params
from truetune.backend.precision import full_precision
from truetune.errors import TrainingError
from truetune.gradients.class_weights import Shares
from truetune.gradients.clipping.clipped_sum import ClippedSum, PerExampleGrads
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.factored.forms import GradForms
from truetune.gradients.factored.ghost_norm import with_squared_norms
from truetune.gradients.tracing.model_state import ModelState
from truetune.gradients.tracing.traced_pass import TracedPass, run_pass

_BUDGETS: WeakKeyDictionary[nn.Module, float | None] = WeakKeyDictionary()


def set_memory_limit(model: nn.Module, most_bytes: float | None) -> None:
    """A second pass adds straight to `.grad`, so after an error in it the step cannot go on."""
    _BUDGETS[model] = most_bytes


def has_memory_limit(model: nn.Module) -> bool:
    return _BUDGETS.get(model) is not None


class FlatClipper:
    """Clips whole gradients. Made just before a pass, and given to it as `keep`."""

    def __init__(self, model: nn.Module, clipping: Clipping, limit_memory: bool) -> None:
        self._model, self._weights, self._clipping = model, unsharded_params(model), clipping
        self._room = _BUDGETS.get(model) if limit_memory else None
        self._device = next(iter(self._weights.values())).device
        self._generators = None if self._room is None else _generator_states(self._device)
        self._arrived: set[str] = set()
        self._shares = Shares()
        self.dropped: dict[str, Tensor] = {}  # their squared norms
        self.norm_incomplete = False  # a gradient came in parts, whose norms do not add

    def __call__(self, name: str, terms: GradForms) -> GradForms:
        if self._room is None or not terms:
            return terms
        size, is_a_part = sum(term.nbytes for term in terms), name in self._arrived
        self._arrived.add(name)
        self.norm_incomplete |= name in self.dropped
        if size <= self._room or is_a_part:
            self._room -= size
            return terms
        self.dropped[name] = with_squared_norms(terms, self._device)[1]
        return ()

    def clipped(self, finished: TracedPass) -> ClippedSum:
        self._shares = finished.class_weights.shares()
        return PerExampleGrads(finished, self.dropped.values()).clipped(self._clipping)

    def add_dropped(
        self, losses_of: LossesOf, batch: Batch, norms: Tensor, state: ModelState
    ) -> None:
        """Take the pass again, with the same dropout, and add what was dropped to each `.grad`."""
        waiting, factors = dict(self.dropped), self._shares.factors(self._clipping.factors, norms)

        def add(name: str, terms: GradForms) -> GradForms:
            if terms and name in waiting:
                self._add(name, terms, factors, waiting.pop(name)[0])
            return ()

        state.restore()
        _restore_generators(self._device, self._generators)
        again = run_pass(self._model, losses_of, batch, state, keep=add)
        if again.cause or waiting:
            raise TrainingError(
                "The model ran differently the second time, so its gradients cannot be clipped in "
                "two passes. Raise --clipping_memory."
            )

    def _add(self, name: str, terms: GradForms, factors: Tensor, allowed: Tensor) -> None:
        """No part may be longer than it was measured, so the bound holds even if they differ."""
        terms, (squares, _) = with_squared_norms(terms, self._device)
        counts = (factors > 0) & squares.isfinite()
        weights = factors * (allowed / squares).sqrt().where(squares > allowed, 1)
        weight = self._weights[name]
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        with torch.no_grad(), full_precision(self._device):
            for term in terms:
                term.only(counts).add_to(weight.grad, weights.where(counts, 0))


def _generator_states(device: torch.device) -> tuple[Tensor, Tensor | None]:
    own = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    return torch.get_rng_state(), own


def _restore_generators(device: torch.device, states: tuple[Tensor, Tensor | None] | None) -> None:
    assert states is not None
    torch.set_rng_state(states[0])
    if states[1] is not None:
        torch.get_device_module(device).set_rng_state(states[1], device)
