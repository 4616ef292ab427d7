"""Scores pairs with DPO's reference model once, so that no step needs a second model."""

from collections.abc import Sequence

import numpy as np
from torch import nn

from truetune.data.batching.collate import MicroBatchLimit
from truetune.errors import InputError
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.models.objectives.preference_loss import PreferenceLosses
from truetune.models.objectives.task_loss import evaluating
from truetune.training.batching.loader import MicroBatchLoader
from truetune.training.batching.source import TokenDataset
from truetune.training.batching.user_level import UserLevelSource
from truetune.training.predicting import Advance
from truetune.training.run import Run
from truetune.training.setup.fixed_shapes import rounds_coarsely

REFERENCE = "reference"  # in a checkpoint's `may_differ`


def pairs_to_train_on(run: Run) -> tuple[MicroBatchLoader, list[int]]:
    """Gives a loader by pair, and the pairs that the remaining steps will draw.

    In a private run each pair has a pass to itself, so that its values depend on no other record.
    """
    is_drawn = np.zeros(len(run.train), bool)
    for step in run.sampler.steps_from(run.start.step):
        is_drawn[list(step.records)] = True
        if is_drawn.all():
            break
    return _by_pair(run, np.flatnonzero(is_drawn).tolist())


def _by_pair(run: Run, units: list[int]) -> tuple[MicroBatchLoader, list[int]]:
    loader, source, pairs = run.train, run.train.source, units
    if isinstance(source, UserLevelSource):
        pairs, source = source.records_of(units), source.tokens
    limit = MicroBatchLimit(1) if run.is_private else loader.limit
    return MicroBatchLoader(source, limit, loader.same_length, loader.mesh), pairs


def fill_ref_log_probs(
    ref_model: nn.Module,
    losses_of: PreferenceLosses,
    loader: MicroBatchLoader,
    pairs: Sequence[int],
    advance: Advance = lambda _: None,
) -> None:
    """A collective. The loader's batches hold the values from now on, on every rank."""
    source, ranks, found = loader.source, loader.mesh.ranks, dict[int, list[float]]()
    assert isinstance(source, TokenDataset)
    with evaluating(ref_model), quick_products(ref_model):
        for batch in loader.micro_batches(pairs):
            values = losses_of.log_probs(ref_model, batch.tensors).tolist()
            found |= zip(batch.records, values, strict=False)  # A dummy's has no record.
            advance(len(batch.records) * ranks.world_size)
    for part in filter(None, ranks.all_gather(found)):
        source.ref_log_probs[list(part)] = list(part.values())


def identify_reference(run: Run, ref_model: nn.Module, losses_of: PreferenceLosses) -> list[float]:
    """A collective. Gives a dummy pair's log-probability, and how far rounding may move it.

    A resumed run is refused if its checkpoint has another value.
    """
    loader, _ = _by_pair(run, [])
    with evaluating(ref_model):
        value = losses_of.log_probs(ref_model, loader.dummy_batch().tensors).sum().item()
    ours = run.mesh.ranks.broadcast([value, 2e-2 if rounds_coarsely(run) else 1e-4])
    theirs = run.start.meta.may_differ.get(REFERENCE, ours) if run.start.meta else ours
    if abs(ours[0] - theirs[0]) > abs(theirs[0]) * max(ours[1], theirs[1]):
        raise InputError(
            f"{run.start.checkpoint} was tuned against another reference model. Give the model "
            "that its run started from, freshly loaded."
        )
    return ours
