"""Fits a run's private head: one pass of the frozen model, then `privacy/head.py` on its features.

The gradient engine takes that pass, so each unit's features are those that it would get alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf, size_of
from truetune.backend.rng import seeded
from truetune.data.batching.collate import longest_first
from truetune.data.example import IGNORE_INDEX
from truetune.distributed.mesh import local_shard
from truetune.errors import InputError, PrivacyError, TrainingError
from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import ClipResult, GradSink
from truetune.models.head import output_layer
from truetune.models.objectives.task_loss import TaskLosses, evaluating
from truetune.privacy.head import Features, Head, clipping_norm_for, fit_head
from truetune.privacy.noisy_sums import NoisySums
from truetune.privacy.sampling import poisson_draw
from truetune.training.batching.source import MicroBatch
from truetune.training.checkpoint.checkpointer import Stateful
from truetune.training.private.sharded import in_step
from truetune.training.run import Run
from truetune.training.setup.engine import memory_limit

T = TypeVar("T")
_MOST_ROWS = 64  # of one unit, since the rows of all units are held in memory
_UNITS_AT_A_TIME = 256  # on each rank, between two reports of progress
_SHARE_FOR_THE_NORM, _UNITS_PER_NOISE = 0.08, 30


@dataclass(frozen=True)
class HeadWeights(Stateful):
    """The steps leave the head as it is, so it is not among a checkpoint's trained weights."""

    model: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        layer = output_layer(self.model)
        assert layer is not None
        return {name: weight.detach() for name, weight in layer.named_parameters()}


def fit_private_head(run: Run, advance: Callable[[float], None]) -> float | None:
    """A collective. Sets the model's output layer, and may return a clipping norm for the steps.

    `advance` is told the share that is done.
    """
    plan, layer, ranks = run.privacy, output_layer(run.model), run.mesh.ranks
    assert plan
    assert plan.head
    assert layer is not None
    # The charge is for every unit, although a draw of them may be enough.
    drawn = poisson_draw(plan.key, 0, len(run.train), plan.head.sample_rate)
    units, tap = longest_first(drawn.tolist(), run.train.lengths).tolist(), _FeatureTap(run, layer)
    passes, parts, size = _Passes(run, tap), [], _UNITS_AT_A_TIME * ranks.world_size
    with evaluating(run.model):
        for first in range(0, len(units), size):
            for batch, result in passes.over(units[first : first + size]):
                parts.append((batch.records, tap.with_targets(result, batch.tensors)))
            advance(min((first + size) / len(units), 1))
    features = _of_all_ranks(parts, drawn, run)
    del parts
    sums, losses = NoisySums(plan.head.charge.noise_multiplier, plan.key), tap.losses
    measures_norm = plan.steps > 0 and run.settings.leaves_clipping_open
    assert losses.task.link
    form = losses.task.link, (layer.out_features, layer.in_features), layer.bias is not None
    spared = _SHARE_FOR_THE_NORM if measures_norm else 0.0
    fit = partial(fit_head, features, *form, sums, losses.class_weights, spared)
    _put_in(layer, ranks.on_first(fit), run)
    return _clipping_norm(run, sums) if measures_norm else None


def _clipping_norm(run: Run, sums: NoisySums) -> float | None:
    """A collective. Takes the gradient norms of enough units to stand out from the noise."""
    plan, ranks = run.privacy, run.mesh.ranks
    assert plan
    wanted = max(_UNITS_PER_NOISE * sums.std(_SHARE_FOR_THE_NORM), _UNITS_AT_A_TIME)
    drawn = poisson_draw(plan.key, 0, len(run.train), min(wanted / plan.census.count, 1))
    with seeded(int(plan.key.token("head's dropout", ranks.rank)[:15], 16)):
        results = _Passes(run, run.losses_of_a_unit).over(drawn.tolist())
        parts = [(batch.records, result.norms.float().cpu()) for batch, result in results]
    run.model.zero_grad()
    norms = torch.cat([torch.empty(0, device="cpu"), *_of_all_ranks(parts, drawn, run)])
    return ranks.on_first(lambda: clipping_norm_for(norms, sums))


def _of_all_ranks(parts: list[tuple[Sequence[int], T]], drawn: NDArray, run: Run) -> list[T]:
    everyones = list(chain(*run.mesh.ranks.all_gather(parts)))
    if sorted(unit for units, _ in everyones for unit in units) != drawn.tolist():
        raise PrivacyError("The private head was not given each drawn unit exactly once.")
    return [part for _, part in everyones]


class _Passes:
    """Has the gradient engine run units, and throws their gradients away."""

    def __init__(self, run: Run, losses_of: LossesOf) -> None:
        assert run.privacy
        self._model, self._loader, self._losses_of = run.model, run.train, losses_of
        self._engine = build_engine(run.settings.privacy.gradient_method, memory_limit(run))
        self._seed = int(run.privacy.key.token("head's choice of records"), 16)

    def over(self, units: Sequence[int]) -> Iterator[tuple[MicroBatch, ClipResult]]:
        """A collective. Yields this rank's micro-batches."""
        model, loader = self._model, self._loader
        # Clipping by layer keeps no gradient, and so never needs a second pass.
        clipping, nowhere = Clipping(1.0, "by_layer"), GradSink(lambda _: None)
        with in_step(
            model, self._losses_of, loader.mesh, loader.dummy_batch().tensors
        ) as losses_of:
            for batch in loader.micro_batches(units, self._seed):
                if batch.is_dummy:
                    continue
                result = self._engine.add_clipped(
                    model, losses_of, batch.tensors, clipping, batch.shape, nowhere
                )
                if len(result.norms) != len(batch.records):
                    raise PrivacyError("A micro-batch does not have exactly one row for each unit.")
                yield batch, result


def _put_in(layer: nn.Linear, head: Head, run: Run) -> None:
    rows = run.mesh.own_rows(layer.out_features)
    for name, weight in layer.named_parameters():
        if not (values := getattr(head, name)).isfinite().all():
            raise TrainingError("The private head is not finite. Add --private_head False.")
        local_shard(weight).copy_(values[rows.start : rows.stop])


class _FeatureTap:
    """Stands in for a loss that reads all of its own unit's features, and reports them."""

    def __init__(self, run: Run, layer: nn.Linear) -> None:
        assert isinstance(run.losses_of, TaskLosses)
        self.losses, self._run, self._layer = run.losses_of, run, layer

    def __call__(self, model: nn.Module, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        calls: list[tuple[Tensor, Tensor]] = []
        hook = self._layer.register_forward_hook(lambda _, x, y: calls.append((x[0], y)))
        with hook, torch.no_grad():
            logits = self.losses.logits(model, self._by_record(batch))
        if len(calls) != 1 or calls[0][1].shape != logits.shape:
            raise InputError(
                "This model's logits do not come straight from one linear layer, so it cannot "
                "have a private head. Add --private_head False."
            )
        features = calls[0][0].float().reshape(size_of(batch), -1, self._layer.in_features)
        return features.sum((1, 2)), {"features": features}

    def _by_record(self, batch: Batch) -> Batch:
        by_user = self._run.settings.protects_users
        return {name: each.flatten(0, 1) for name, each in batch.items()} if by_user else batch

    def with_targets(self, result: ClipResult, batch: Batch) -> Features:
        """Leaves out the rows with no target. A unit with too many keeps evenly spaced ones."""
        features = result.metrics["features"][: size_of(batch)].cpu()
        task, (units, rows, _) = self.losses.task, features.shape
        targets = task.targets(self._by_record(batch)).reshape(units, rows, -1).cpu()
        is_row = torch.ones(units, rows, dtype=torch.bool, device="cpu")
        if task.link == "softmax":
            targets = targets[..., 0]
            is_row = targets != IGNORE_INDEX
        stride = (is_row.sum(1, keepdim=True) / _MOST_ROWS).ceil().clamp(min=1)
        is_row &= (is_row.cumsum(1) - 1) % stride == 0
        kept = (~is_row).argsort(dim=1, stable=True)[:, : max(int(is_row.sum(1).max()), 1)]
        at = torch.arange(units, device="cpu")[:, None], kept
        # Padding that is not finite would void its unit's other rows.
        return Features(features[at].where(is_row[at][..., None], 0), targets[at], is_row[at])
