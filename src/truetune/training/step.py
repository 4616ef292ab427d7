"""How an ordinary step's examples become its gradient. A private one is in `private/step.py`."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor, nn

from truetune.backend.architectures import is_among_experts
from truetune.backend.batch import LossesOf
from truetune.backend.graph import nodes_behind
from truetune.backend.parameters import gradient_totals, trainable, unsharded_params
from truetune.backend.rng import seeded
from truetune.distributed.mesh import Mesh, add_over_replicas, local_shard, norm_of
from truetune.errors import TrainingError
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import MicroBatch
from truetune.training.optim.loss_scale import OVERFLOW, LossScale
from truetune.training.samplers import Step
from truetune.training.stats import NOT_FINITE, StatsSum, StepStats


class GradientStep(Protocol):
    """The loop calls `compute`. A trial, whose gradients are thrown away, calls its two parts."""

    def compute(self, step: Step) -> StepStats:
        """A collective. Leaves the step's gradient in each `.grad`."""

    def accumulate(self, batch: MicroBatch) -> None:
        """Adds the micro-batch's share to each `.grad`."""

    def finish(self, step: Step) -> object:
        """A collective. Turns the sums in `.grad` into the step's gradient."""


class PlainGradientStep:
    """Computes the gradient of the mean loss over all the step's targets."""

    def __init__(
        self,
        model: nn.Module,
        losses_of: LossesOf,
        loader: MicroBatchLoader,
        scale: LossScale,
        fast_paths: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._model, self._losses_of, self._stats = model, losses_of, StatsSum()
        self._loader, self._mesh = loader, loader.mesh
        self._scale, self._fast_paths = scale, fast_paths
        self._used: set[Tensor | None] = set()

    def compute(self, step: Step) -> StepStats:
        self._model.zero_grad()
        stats = None
        while stats is None:  # fp16 may need another try, at a lower scale.
            with seeded(step.seed ^ self._mesh.ranks.rank):
                for batch in self._loader.micro_batches(step.records, step.seed):
                    self.accumulate(batch)
            stats = self.finish(step)
        return stats

    def accumulate(self, batch: MicroBatch) -> None:
        counts = batch.target_counts
        with self._fast_paths():
            losses = self._losses_of(self._model, batch.tensors)
            total = (losses.where(counts > 0, 0) * counts).sum()  # a mean of no targets is NaN
            if self._mesh.shards is not None:  # FSDP2 gives zeros to unused weights.
                self._used |= {getattr(node, "variable", None) for node in nodes_behind(total)}
            (total * self._scale.value).backward()
        self._stats.add(total, counts.sum())

    def finish(self, step: Step) -> StepStats | None:
        """Returns None if the gradient overflowed, and the step must be taken again."""
        stats, scale = self._stats.take(self._mesh.ranks), self._scale
        if not math.isfinite(stats.total):
            remedy = OVERFLOW if scale.adapts else NOT_FINITE
            raise TrainingError(f"The loss is {stats.total} at step {step.number}. {remedy}")
        sums = self._used_on_any_rank()
        add_over_replicas(sums, self._mesh)
        if scale.adapts and not math.isfinite(norm_of(sums, self._mesh)):
            self._model.zero_grad()
            if not scale.lower():
                raise TrainingError(f"Step {step.number} has no finite gradient. {OVERFLOW}")
            return None
        for total in sums.values():
            local_shard(total).div_(max(stats.weight, 1) * scale.value)
        scale.note_steady_step()
        return stats

    def _used_on_any_rank(self) -> dict[str, Tensor]:
        """A weight that no rank used keeps no gradient, so the optimizer leaves it alone.

        An expert always counts as used. Padding is routed too, so its use would depend on how the
        step was cut up.
        """
        weights = trainable(self._model)
        if self._mesh.shards is None:
            ours = set(existing_gradients(self._model))
        else:
            ours = {name for name, w in unsharded_params(self._model).items() if w in self._used}
        uses = self._mesh.ranks.all_reduce_sum(
            *(name in ours or is_among_experts(name) for name in weights)
        )
        used, self._used = {name for name, count in zip(weights, uses, strict=True) if count}, set()
        for name in weights.keys() - used:
            weights[name].grad = None
        return gradient_totals(self._model, used)


def clip_whole_gradient(model: nn.Module, mesh: Mesh, max_norm: float) -> float:
    """Does what torch's `clip_grad_norm_` does, over all shards."""
    gradients = existing_gradients(model)
    norm = norm_of(gradients, mesh)
    factor = max_norm / (norm + 1e-6)
    if factor < 1:
        for gradient in gradients.values():
            local_shard(gradient).mul_(factor)
    return norm


def existing_gradients(model: nn.Module) -> dict[str, Tensor]:
    return {name: w.grad for name, w in trainable(model).items() if w.grad is not None}
