"""Chooses the loss scale for fp16 on a dummy example, so that no record decides it."""

import math

from truetune.backend.rng import seeded
from truetune.distributed.collectives import add_over_replicas, norm_of
from truetune.errors import InputError
from truetune.training.optim.loss_scale import FIRST_SCALE, OVERFLOW, LossScale
from truetune.training.run import Run
from truetune.training.step import existing_gradients

_HEADROOM = 16  # for records whose gradient is larger than the dummy example's


def loss_scale_for(run: Run) -> LossScale:
    """A collective. Refuses a model that overflows at any scale."""
    if run.settings.model.precision != "fp16":
        return LossScale()
    if run.is_private and not run.train.source.has_public_dummy:
        return LossScale(FIRST_SCALE / _HEADROOM)
    scale = LossScale(FIRST_SCALE * _HEADROOM, adapts=True)
    while not _is_finite_at(scale.value, run):
        if not scale.lower():
            raise InputError(f"--fp16: {OVERFLOW}")
    if not run.is_private and run.start.meta and run.start.meta.loss_scale:
        return LossScale(**run.start.meta.loss_scale)  # type: ignore[arg-type]
    return LossScale(scale.value / _HEADROOM, adapts=not run.is_private)


def _is_finite_at(scale: float, run: Run) -> bool:
    with seeded(0):
        loss = run.losses_of_a_unit(run.model, run.train.dummy_batch().tensors).sum()
        (loss * scale).backward()
    gradients = existing_gradients(run.model)
    add_over_replicas(gradients, run.mesh)
    norm = norm_of(gradients, run.mesh)
    run.model.zero_grad()
    if run.mesh.ranks.all_reduce_max(not loss.isfinite()):
        raise InputError(f"--fp16: {OVERFLOW}")
    return math.isfinite(norm)
