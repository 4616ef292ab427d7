"""How a step's examples become its gradient: the one place where private runs differ."""

import math
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf
from truetune.backend.graph import nodes_behind
from truetune.backend.parameters import gradient_totals, trainable, unsharded_params
from truetune.distributed.collectives import add_over_replicas, norm_of
from truetune.distributed.mesh import Mesh, local_shard
from truetune.distributed.process_group import Ranks
from truetune.errors import TrainingError
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import GradientEngine
from truetune.models.objectives.router_loss import is_among_experts
from truetune.privacy.ledger import Accountant
from truetune.privacy.mechanism import Mechanism
from truetune.privacy.private_step import private_step
from truetune.privacy.randomness import SecretKey
from truetune.training.batching.loader import MicroBatch
from truetune.training.optim.loss_scale import OVERFLOW, LossScale
from truetune.training.samplers import Step
from truetune.training.sharded_step import ShardedClipping
from truetune.training.terminal import Log

_WAY_OUT = "Lower --learning_rate, add a warm-up, or check the model's weights."


@dataclass(frozen=True)
class StepStats:
    """A weighted mean of losses, kept as two sums so that tallies add."""

    total: float = 0.0
    weight: float = 0
    clipped: float = 0  # how many of a private run's examples
    not_finite: float = 0

    def __add__(self, other: "StepStats") -> "StepStats":
        return StepStats(*map(operator.add, astuple(self), astuple(other)))

    @property
    def mean(self) -> float | None:
        return self.total / self.weight if self.weight else None


class _Sums:
    """A step's tally, kept on the device so that no micro-batch waits for it."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def add(self, *figures: Tensor) -> None:
        self._parts.append(torch.stack([figure.detach().double() for figure in figures]))

    def take(self, ranks: Ranks) -> StepStats:
        """A collective."""
        parts, self._parts = self._parts, []
        ours = StepStats(*torch.stack(parts).sum(0).tolist()) if parts else StepStats()
        return StepStats(*ranks.all_reduce_sum(*astuple(ours)))


class GradientStep(Protocol):
    def accumulate(self, batch: MicroBatch) -> None:
        """Add the micro-batch's share to each `.grad`."""

    def finish(self, step: Step) -> StepStats | None:
        """Leave the step's gradient in each `.grad`, and give its loss. None: take it again."""


class PlainGradientStep:
    """The gradient of the mean loss over all the step's targets."""

    def __init__(
        self,
        model: nn.Module,
        losses_of: LossesOf,
        mesh: Mesh,
        scale: LossScale,
        fast_paths: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self._model, self._losses_of, self._sums = model, losses_of, _Sums()
        self._mesh, self._scale, self._fast_paths = mesh, scale, fast_paths
        self._used: set[Tensor | None] = set()

    def accumulate(self, batch: MicroBatch) -> None:
        counts = batch.target_counts
        with self._fast_paths():
            losses = self._losses_of(self._model, batch.tensors)
            total = (losses.where(counts > 0, 0) * counts).sum()  # a mean of no targets is NaN
            if self._mesh.shards is not None:  # FSDP2 gives zeros to the unused
                self._used |= {getattr(node, "variable", None) for node in nodes_behind(total)}
            (total * self._scale.value).backward()
        self._sums.add(total, counts.sum())

    def finish(self, step: Step) -> StepStats | None:
        stats, scale = self._sums.take(self._mesh.ranks), self._scale
        if not math.isfinite(stats.total):
            remedy = OVERFLOW if scale.adapts else _WAY_OUT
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
            ours = existing_gradients(self._model).keys()
        else:
            ours = {
                n: w for n, w in unsharded_params(self._model).items() if w in self._used
            }.keys()
        uses = self._mesh.ranks.all_reduce_sum(
            *(name in ours or is_among_experts(name) for name in weights)
        )
        used, self._used = {name for name, count in zip(weights, uses, strict=True) if count}, set()
        for name in weights.keys() - used:
            weights[name].grad = None
        return gradient_totals(self._model, used)


class PrivateGradientStep:
    """Each example's gradient clipped; their sum noised once and divided by its expected count.

    What the examples hold, and how many were drawn, changes nothing but that sum.
    """

    def __init__(
        self,
        model: nn.Module,
        losses_of: LossesOf,
        mechanism: Mechanism,
        key: SecretKey,
        accountant: Accountant,
        mesh: Mesh,
        scale: float,
        dummy: Batch,
        log: Log,
        engine: GradientEngine,
    ) -> None:
        self._model, self._mesh, self._scale, self._sums = model, mesh, scale, _Sums()
        self._mechanism, self._key, self._log = mechanism, key, log
        self._accountant = accountant
        self._engine = engine
        self._losses_of = lambda model, batch: losses_of(model, batch) * scale
        self._clipping = Clipping(mechanism.max_grad_norm, mechanism.clipping, scale)
        self._sharded = None
        if mesh.shards is not None:
            self._sharded = ShardedClipping(
                model, self._losses_of, mesh, dummy, self._clipping, engine
            )
        self._told: set[str] = set()
        self._to_tell: set[str] = set()

    def accumulate(self, batch: MicroBatch) -> None:
        if batch.is_dummy:  # sharded ranks are kept in step pass by pass
            return
        if self._sharded:
            clipped = self._sharded.add(batch.tensors, batch.shape)
        else:
            clipped = self._engine.add_clipped(
                self._model, self._losses_of, batch.tensors, self._clipping, batch.shape
            )
        finite, is_clipped = clipped.losses.isfinite(), clipped.norms > self._clipping.bound
        total = clipped.losses.where(finite, 0).sum() / self._scale
        lost = (~clipped.norms.isfinite()).sum()
        self._sums.add(total, finite.sum(), (is_clipped & finite).sum(), lost)
        if clipped.method == "loop" and self._engine.method == "auto" and len(clipped.losses) > 1:
            self._to_tell.add(
                f"Taking one example at a time, which is exact but slower: {clipped.reason}"
            )

    def finish(self, step: Step) -> StepStats:
        if self._sharded:
            self._sharded.wait_for_the_others()
        # A weight that no example used gets noise too, or its standing still would give that away.
        sums = gradient_totals(self._model)
        add_over_replicas(sums, self._mesh)
        # Noise follows the coordinate, so each gets it once, and the same in every copy.
        parts = {name: local_shard(total) for name, total in sums.items()}
        offsets = {name: self._mesh.first_coordinate(total) for name, total in sums.items()}
        private_step(
            parts,
            self._mechanism,
            self._key,
            step.number,
            self._accountant.charge,
            loss_scale=self._scale,
            offsets=offsets,
        )
        stats = self._sums.take(self._mesh.ranks)
        if stats.not_finite:
            remedy = _WAY_OUT if self._scale == 1 else OVERFLOW
            self._to_tell.add(f"Some gradients are not finite, and count as zero. {remedy}")
        self._tell_once()
        return stats

    def _tell_once(self) -> None:
        ranks = self._mesh.ranks
        if ranks.all_reduce_max(len(self._to_tell - self._told)):
            for line in sorted(set().union(*ranks.all_gather(self._to_tell)) - self._told):
                self._told.add(line)
                self._log(line)


def clip_whole_gradient(model: nn.Module, mesh: Mesh, max_norm: float) -> float:
    """As torch's `clip_grad_norm_`, over all shards."""
    gradients = existing_gradients(model)
    norm = norm_of(gradients, mesh)
    factor = max_norm / (norm + 1e-6)
    if factor < 1:
        for gradient in gradients.values():
            local_shard(gradient).mul_(factor)
    return norm


def existing_gradients(model: nn.Module) -> dict[str, Tensor]:
    return {name: w.grad for name, w in trainable(model).items() if w.grad is not None}


def require_finite_weights(model: nn.Module, ranks: Ranks) -> None:
    """Reads only the weights that would be released, so in a private run it costs no epsilon."""
    broken = [name for name, w in trainable(model).items() if not local_shard(w).isfinite().all()]
    for names in filter(None, ranks.all_gather(broken)):
        raise TrainingError(f"Training left {names[0]} with values that are not finite. {_WAY_OUT}")
