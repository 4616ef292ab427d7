"""Sums a step's clipped gradients over its micro-batches and over the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from truetune.compat.opacus.distributed import fsdp_units
from truetune.distributed.lockstep import Lockstep
from truetune.distributed.mesh import Mesh, add_into_shards, add_over_replicas
from truetune.gradients.engine import Clipped


class StepSums:
    """Each rank adds the examples that it holds. A sharded model's sums are sharded too."""

    def __init__(
        self, model: nn.Module, mesh: Mesh, weights: Callable[[], dict[str, nn.Parameter]]
    ) -> None:
        self._mesh, self._weights, self._units = mesh, weights, fsdp_units(model)
        self._totals: dict[str, Tensor] = {}
        self._lockstep: Lockstep | None = None

    def names(self) -> set[str]:
        return set(self._weights())

    def clear(self) -> None:
        self._totals = {}

    def add(self, clipped: Clipped) -> None:
        if self._lockstep is None:
            clipped.move_all_to(self._all_totals())
        else:
            self._lockstep.before_reduce()
            add_into_shards(self._all_totals(), self._mesh, clipped.move_to)

    def take(self) -> dict[str, Tensor]:
        """A collective. Every trained weight has a sum, so that the noise reaches it."""
        totals = self._all_totals()
        self.clear()
        add_over_replicas(totals, self._mesh)
        return totals

    @contextmanager
    def in_lockstep(self, dummy_pass: Callable[[], None]) -> Iterator[None]:
        """Sharded ranks gather weights together, though each may need other passes."""
        if self._mesh.shards is None:
            yield
            return
        self._lockstep = Lockstep(self._mesh.ranks, dummy_pass)
        yield
        self._lockstep.wait_for_the_others(
            lambda: add_into_shards(self._all_totals(), self._mesh, lambda *_: None)
        )

    def before_pass(self) -> None:
        if self._lockstep is not None:
            self._lockstep.before_pass()

    def reshard(self) -> None:
        """FSDP2 keeps the root's weights gathered after a forward pass with no backward."""
        for unit in self._units:
            unit.reshard()

    def _all_totals(self) -> dict[str, Tensor]:
        weights = self._weights()
        self._totals = {
            name: self._totals[name] if name in self._totals else torch.zeros_like(weight)
            for name, weight in weights.items()
        }
        return self._totals
