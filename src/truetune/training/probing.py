"""What fp16 does to this model, tried on a made-up example so that no record decides anything."""

import math

from truetune.errors import InputError
from truetune.gradients.passes import trainable
from truetune.ranks.reducing import add_over_replicas, norm_of
from truetune.training.prepare import Run
from truetune.training.scaling import FIRST_SCALE, OVERFLOW, LossScale
from truetune.training.seeding import seeded

_HEADROOM = 16  # for records whose gradient is larger than the made-up example's


def loss_scale_for(run: Run) -> LossScale:
    """A collective. Refuses a model that overflows at any scale."""
    if run.precision != "fp16":
        return LossScale()
    scale = LossScale(FIRST_SCALE * _HEADROOM, adapts=True)
    while not _is_finite_at(scale.value, run):
        if not scale.lower():
            raise InputError(f"--fp16: {OVERFLOW}")
    if not run.is_private and run.start.progress and run.start.progress.loss_scale:
        return LossScale(**run.start.progress.loss_scale)  # type: ignore[arg-type]
    return LossScale(scale.value / _HEADROOM, adapts=not run.is_private)


def _is_finite_at(scale: float, run: Run) -> bool:
    with seeded(0):
        loss = run.losses_of(run.model, run.train.filler().tensors).sum()
        (loss * scale).backward()
    gradients = {name: w.grad for name, w in trainable(run.model).items() if w.grad is not None}
    add_over_replicas(gradients, run.layout)
    norm = norm_of(gradients, run.layout)
    run.model.zero_grad()
    if run.layout.ranks.most(not loss.isfinite()):
        raise InputError(f"--fp16: {OVERFLOW}")
    return math.isfinite(norm)
