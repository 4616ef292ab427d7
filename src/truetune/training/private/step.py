"""A step of DP-SGD: clip each drawn unit's gradient, add them up, noise the sum and divide it."""

from itertools import chain

from torch import nn

from truetune.backend.batch import LossesOf
from truetune.backend.parameters import gradient_totals
from truetune.backend.rng import seeded
from truetune.distributed.mesh import add_over_replicas, local_shard
from truetune.errors import PrivacyError
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import GradientEngine
from truetune.privacy.noise_ahead import NoiseAhead
from truetune.privacy.private_step import private_step
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import MicroBatch
from truetune.training.private.plan import Accountant, PoissonSampler
from truetune.training.private.sharded import ShardedClipping
from truetune.training.samplers import Step
from truetune.training.stats import ClippingStats, StepStats


class PrivateGradientStep:
    """After `compute`, `.grad` holds one charged output of the plan's mechanism and nothing else.

    It trusts neither the loop nor the loader's division of the work: it makes each draw again, and
    refuses a step whose micro-batches do not hold exactly the drawn units, once each.
    """

    def __init__(
        self,
        model: nn.Module,
        losses_of: LossesOf,
        loader: MicroBatchLoader,
        engine: GradientEngine,
        accountant: Accountant,
        loss_scale: float,
        stats: ClippingStats,
    ) -> None:
        self._model, self._loader, self._engine, self._stats = model, loader, engine, stats
        self._plan, self._charge = (plan := accountant.plan), accountant.charge
        self._draws = PoissonSampler(plan, len(loader)).steps_from(plan.start.step)
        self._losses_of = lambda model, batch: losses_of(model, batch) * loss_scale
        self._clipping = Clipping(plan.mechanism.max_grad_norm, plan.mechanism.clipping, loss_scale)
        self._ahead = NoiseAhead(loader.mesh.ranks.local_world_size)
        self._sharded = None
        if loader.mesh.shards is not None:
            self._sharded = ShardedClipping(model, self._losses_of, loader, engine, self._clipping)

    def compute(self, step: Step) -> StepStats:
        """A collective. No step number comes twice, so no noise is used twice."""
        if step != next(self._draws, None):
            raise PrivacyError(f"Step {step.number} is not the next Poisson draw of the plan.")
        ranks, clipped = self._loader.mesh.ranks, list[int]()
        self._model.zero_grad()
        with seeded(step.seed ^ ranks.rank):
            for batch in self._loader.micro_batches(step.records, step.seed):
                self.accumulate(batch)
                clipped += batch.records
        stats = self.finish(step)
        if sorted(chain(*ranks.all_gather(clipped))) != step.records:
            self._model.zero_grad()
            raise PrivacyError(f"Step {step.number} did not hold each drawn unit exactly once.")
        return stats

    def accumulate(self, batch: MicroBatch) -> None:
        if batch.is_dummy:  # Sharded ranks keep each other in step pass by pass.
            return
        if self._sharded:
            result = self._sharded.add(batch.tensors, batch.shape)
        else:
            result = self._engine.add_clipped(
                self._model, self._losses_of, batch.tensors, self._clipping, batch.shape
            )
        if len(result.norms) != len(batch.records):
            raise PrivacyError("A micro-batch does not have exactly one row for each unit.")
        self._stats.add(result, self._clipping)

    def finish(self, step: Step) -> StepStats:
        if self._sharded:
            self._sharded.wait_for_the_others()
        # A weight that no example used gets noise too, or its standing still would give that away.
        sums, mesh = gradient_totals(self._model), self._loader.mesh
        add_over_replicas(sums, mesh)
        # Noise follows the coordinate, so each gets it once, and the same in every copy.
        private_step(
            {name: local_shard(total) for name, total in sums.items()},
            self._plan.mechanism,
            self._plan.key,
            step.number,
            self._charge,
            loss_scale=self._clipping.loss_scale,
            offsets={name: mesh.first_coordinate(total) for name, total in sums.items()},
            ahead=self._ahead if step.number and self._loader.device.type != "cpu" else None,
        )
        return self._stats.take(self._clipping)
