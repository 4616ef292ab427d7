"""Adds clipped gradients into a sharded model's, and keeps the ranks in step meanwhile."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from truetune.backend.batch import Batch, FixedShape, LossesOf
from truetune.backend.parameters import gradient_totals
from truetune.distributed.lockstep import Lockstep
from truetune.distributed.mesh import Mesh, add_into_shards
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import Clipped, ClipResult, GradientEngine, GradSink, dummy_pass
from truetune.gradients.opaque import opaque
from truetune.models.fsdp import reducing_gradients
from truetune.training.batching.loader import MicroBatchLoader


class LockstepLoss:
    """Wraps `losses_of` for code that may call it more often on one rank than on another."""

    def __init__(self, model: nn.Module, losses_of: LossesOf, mesh: Mesh, dummy: Batch) -> None:
        self._losses_of = losses_of
        self.lockstep = Lockstep(
            mesh.ranks,
            lambda: dummy_pass(model, losses_of, dummy),
            lambda: reducing_gradients(model),
        )

    def __call__(self, model: nn.Module, batch: Batch) -> Tensor:
        opaque(self.lockstep.before_pass)
        return self._losses_of(model, batch)


@contextmanager
def in_step(model: nn.Module, losses_of: LossesOf, mesh: Mesh, dummy: Batch) -> Iterator[LossesOf]:
    """Keeps the ranks in step during trials, whose gradients are not kept."""
    if mesh.shards is None:
        yield losses_of
        return
    stepping = LockstepLoss(model, losses_of, mesh, dummy)
    yield stepping
    stepping.lockstep.wait_for_the_others()


class ShardedClipping:
    """Each gradient is clipped whole, on its own rank, before any shard of it is sent."""

    def __init__(
        self,
        model: nn.Module,
        losses_of: LossesOf,
        loader: MicroBatchLoader,
        engine: GradientEngine,
        clipping: Clipping,
    ) -> None:
        self._model, self._mesh, self._engine, self._clipping = model, loader.mesh, engine, clipping
        self._losses_of = LockstepLoss(model, losses_of, loader.mesh, loader.dummy_batch().tensors)
        self._sink = GradSink(self._take, self._losses_of.lockstep.reducing_pass)

    def add(self, batch: Batch, shape: FixedShape | None) -> ClipResult:
        """Ranks may call this different numbers of times in a step."""
        return self._engine.add_clipped(
            self._model, self._losses_of, batch, self._clipping, shape, self._sink
        )

    def wait_for_the_others(self) -> None:
        self._losses_of.lockstep.wait_for_the_others(lambda: self._reduce(lambda *_: None))

    def _take(self, clipped: Clipped) -> None:
        self._losses_of.lockstep.before_reduce()
        self._reduce(clipped.move_to)

    def _reduce(self, write: Callable[[Tensor, str], None]) -> None:
        add_into_shards(gradient_totals(self._model), self._mesh, write)
