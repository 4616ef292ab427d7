"""The reference on a whole batch: one guarded pass an example, each clipped as it ends."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from truetune.backend.batch import Batch, LossesOf, size_of
from truetune.backend.parameters import CollectiveDesyncError
from truetune.gradients.batch_of_one import explaining_failure
from truetune.gradients.clipping.core import Clipping
from truetune.gradients.reference import ClippedGradient, discard, run_reference
from truetune.gradients.state.guard import RandomState, StateGuard
from truetune.gradients.state.snapshot import Snapshot


class Looped(NamedTuple):
    """Each has one row an example."""

    losses: Tensor
    norms: Tensor
    metrics: dict[str, Tensor]


def clip_each(
    model: nn.Module,
    losses_of: LossesOf,
    batch: Batch,
    clipping: Clipping,
    take: Callable[[ClippedGradient], None],
    probes_outside_state: bool = False,
) -> Looped:
    """Hand `take` each example's clipped gradient, which depends on no other example.

    State that holds no data advances once. After an error the model is as it was.
    """
    guard, losses, norms, metrics = StateGuard(model, losses_of, batch), [], [], []
    try:
        for row in range(size_of(batch)):
            with explaining_failure(guard, row):
                example = guard.run([row])
            clipped = example.current.clipped(clipping)
            example.current.zero_grad()
            take(clipped)
            losses.append(example.losses)
            norms.append(clipped.norms)
            metrics.append(example.metrics)
        if probes_outside_state:
            guard.refuse_outside_state()
    except CollectiveDesyncError:
        raise
    except BaseException:
        guard.snapshot.restore()
        raise
    guard.advance()
    joined = {name: torch.cat([each[name] for each in metrics]) for name in metrics[0]}
    return Looped(torch.cat(losses), torch.cat(norms), joined)


def rehearse_examples(
    model: nn.Module, losses_of: LossesOf, batch: Batch, probes_outside_state: bool
) -> None:
    """Raise what `clip_each` would, and leave the model and the random generators alone."""
    guard, generators = StateGuard(model, losses_of, batch), RandomState(model)
    try:
        for row in range(size_of(batch)):
            with explaining_failure(guard, row):
                guard.run([row], keeps_gradients=False)
        if probes_outside_state:
            guard.refuse_outside_state()
    finally:
        guard.snapshot.restore()
        generators.restore()


def idle_pass(model: nn.Module, losses_of: LossesOf, filler: Batch) -> None:
    """A pass that leaves nothing behind, so that FSDP2's collectives match the other ranks'."""
    snapshot, generators = Snapshot(model), RandomState(model)
    with snapshot.watching():
        run_reference(model, losses_of, filler, discard)
    snapshot.restore()
    generators.restore()
