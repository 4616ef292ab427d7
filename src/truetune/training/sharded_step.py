"""Clipped sums into sharded gradients, with the ranks kept in step."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf, pick, size_of
from truetune.distributed.collectives import add_into_shards
from truetune.distributed.lockstep import Lockstep
from truetune.distributed.mesh import Mesh
from truetune.gradients.api import ClipResult, GradSink, clip_sharded, gradient_totals
from truetune.gradients.clipping.clipped_sum import ClippedSum
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.clipping.flat import has_memory_limit
from truetune.gradients.fast_paths import GradientMethod
from truetune.gradients.fixed_shapes import FixedShape
from truetune.gradients.reference import ClippedGradient
from truetune.gradients.reference_loop import idle_pass
from truetune.models.fsdp import reducing_gradients

_WEIGHT = "weight of the example"


class LockstepLoss:
    """`losses_of`, for code that may call it more often on one rank than on another."""

    def __init__(self, model: nn.Module, losses_of: LossesOf, mesh: Mesh, dummy: Batch) -> None:
        self._losses_of = losses_of
        self.lockstep = Lockstep(
            mesh.ranks,
            lambda: idle_pass(model, losses_of, dummy),
            lambda: reducing_gradients(model),
        )

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        self.lockstep.before_pass()
        inputs = {name: tensor for name, tensor in batch.items() if name != _WEIGHT}
        return self._losses_of(model, inputs) * batch.get(_WEIGHT, 1)


@contextmanager
def in_step(model: nn.Module, losses_of: LossesOf, mesh: Mesh, dummy: Batch) -> Iterator[LossesOf]:
    """For trials, whose gradients are not kept."""
    if mesh.shards is None:
        yield losses_of
        return
    stepping = LockstepLoss(model, losses_of, mesh, dummy)
    yield stepping
    stepping.lockstep.wait_for_the_others()


class ShardedClipping:
    def __init__(
        self,
        model: nn.Module,
        losses_of: LossesOf,
        mesh: Mesh,
        dummy: Batch,
        clipping: Clipping,
        method: GradientMethod,
    ) -> None:
        self._method: GradientMethod = method
        self._model, self._mesh, self._clipping = model, mesh, clipping
        self._losses_of = LockstepLoss(model, losses_of, mesh, dummy)
        # A lone example's gradient is written out whole. Beside a weightless twin it stays as
        # factors, which matters only if most of the model is trained.
        is_all_trained = all(weight.requires_grad for weight in model.parameters())
        self._needs_twin = is_all_trained and not has_memory_limit(model) and method == "auto"

    def add(self, batch: Batch, shape: FixedShape | None) -> ClipResult:
        """Ranks may call this different numbers of times in a step."""
        count = size_of(batch)
        if self._needs_twin and shape:
            shape = replace(shape, rows=max(shape.rows, 2))
        elif self._needs_twin and count == 1:
            batch = pick(batch, [0, 0])
        weight = torch.arange(size_of(batch), device=self._mesh.ranks.device) < count
        sink = GradSink(self._clipping, self._take, self._losses_of.lockstep.reducing_pass)
        clipped = clip_sharded(
            self._model, self._losses_of, {**batch, _WEIGHT: weight}, sink, shape, self._method
        )
        return ClipResult(
            clipped.losses[:count], clipped.norms[:count], clipped.method, clipped.reason
        )

    def wait_for_the_others(self) -> None:
        self._losses_of.lockstep.wait_for_the_others(lambda: self._reduce(lambda *_: None))

    def _take(self, clipped: ClippedSum | ClippedGradient) -> None:
        self._losses_of.lockstep.before_reduce()
        self._reduce(clipped.move_to)

    def _reduce(self, write: Callable[[Tensor, str], None]) -> None:
        add_into_shards(gradient_totals(self._model), self._mesh, write)
