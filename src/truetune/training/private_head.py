"""Fits a run's private head: one pass of the frozen model, then `privacy/head.py` on its features.

The gradient engine takes that pass, so each unit's features are those that it would get alone.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, size_of
from truetune.data.batching.collate import longest_first
from truetune.data.example import IGNORE_INDEX
from truetune.distributed.mesh import local_shard
from truetune.errors import InputError, PrivacyError
from truetune.gradients.api import build_engine
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.engine import GradSink
from truetune.models.head import output_layer
from truetune.models.objectives.task_loss import TaskLosses, evaluating
from truetune.privacy.head import Features, Head, fit_head
from truetune.privacy.noisy_sums import NoisySums
from truetune.privacy.sampling import poisson_draw
from truetune.training.checkpoint.checkpointer import Stateful
from truetune.training.private.sharded import in_step
from truetune.training.run import Run

_MOST_ROWS = 64  # of one unit, since the rows of all units are held in memory
_UNITS_AT_A_TIME = 256  # on each rank, between two reports of progress


@dataclass(frozen=True)
class HeadWeights(Stateful):
    """The steps leave the head as it is, so it is not among a checkpoint's trained weights."""

    model: nn.Module

    def state_dict(self) -> dict[str, Tensor]:
        layer = output_layer(self.model)
        assert layer is not None
        return {name: weight.detach() for name, weight in layer.named_parameters()}


def fit_private_head(run: Run, advance: Callable[[float], None]) -> None:
    """A collective. Sets the model's output layer. `advance` is told the share that is done."""
    plan, layer, ranks = run.privacy, output_layer(run.model), run.mesh.ranks
    assert plan
    assert plan.head
    assert layer is not None
    # The charge is for every unit, although a draw of them may be enough.
    drawn = poisson_draw(plan.key, 0, len(run.train), plan.head.sample_rate)
    units, tap = longest_first(drawn, run.train.lengths).tolist(), _FeatureTap(run, layer)
    parts, size = [], _UNITS_AT_A_TIME * ranks.world_size
    with evaluating(run.model):
        for first in range(0, len(units), size):
            parts += tap.features_of(units[first : first + size])
            advance(min((first + size) / len(units), 1))
    records, features = [], []
    for own, part in chain(*ranks.all_gather(parts)):
        records += own
        features.append(part)
    if sorted(records) != drawn.tolist():
        raise PrivacyError("The private head was not given each drawn unit exactly once.")
    del parts
    losses, sums = tap.losses, NoisySums(plan.head.charge.noise_multiplier, plan.key)
    link, shape = losses.task.link, (layer.out_features, layer.in_features)
    assert link
    has_bias, class_weights = layer.bias is not None, losses.class_weights
    head = ranks.on_first(lambda: fit_head(features, link, shape, has_bias, sums, class_weights))
    _put_in(layer, head, run)


def _put_in(layer: nn.Linear, head: Head, run: Run) -> None:
    rows = run.mesh.own_rows(layer.out_features)
    for weight, values in zip((layer.weight, layer.bias), head, strict=True):
        if values is not None:
            local_shard(weight).copy_(values[rows.start : rows.stop])


class _FeatureTap:
    """Stands in for a loss that reads all of its own unit's features, and reports them."""

    def __init__(self, run: Run, layer: nn.Linear) -> None:
        assert isinstance(run.losses_of, TaskLosses)
        assert run.privacy
        self.losses, self._run, self._layer = run.losses_of, run, layer
        self._engine = build_engine(run.settings.privacy.gradient_method)
        self._seed = int(run.privacy.key.token("head's choice of records"), 16)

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

    def features_of(self, units: Sequence[int]) -> Iterator[tuple[Sequence[int], Features]]:
        """A collective. Yields the units and the features of each of this rank's micro-batches."""
        model, loader, no_gradients = self._run.model, self._run.train, GradSink(lambda _: None)
        with in_step(model, self, loader.mesh, loader.dummy_batch().tensors) as tap:
            for batch in loader.micro_batches(units, self._seed):
                if batch.is_dummy:
                    continue
                result = self._engine.add_clipped(
                    model, tap, batch.tensors, Clipping(1.0), batch.shape, no_gradients
                )
                if len(result.losses) != len(batch.records):
                    raise PrivacyError("A micro-batch does not have exactly one row for each unit.")
                features = result.metrics["features"][: len(batch.records)].cpu()
                yield batch.records, self._with_targets(features, batch.tensors)

    def _with_targets(self, features: Tensor, batch: Batch) -> Features:
        """Leaves out the rows with no target. A unit with too many keeps evenly spaced ones."""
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
