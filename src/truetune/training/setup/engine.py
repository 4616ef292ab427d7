"""Chooses how a run computes each step's gradient: the engine, its memory and the loss scale."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from truetune.backend.rng import seeded
from truetune.distributed.mesh import add_over_replicas, norm_of
from truetune.errors import InputError
from truetune.gradients.api import build_engine
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.gradients.fused.kernels import fused_layers
from truetune.training.optim.loss_scale import FIRST_SCALE, OVERFLOW, LossScale
from truetune.training.private.plan import Accountant
from truetune.training.private.step import PrivateGradientStep
from truetune.training.run import Run
from truetune.training.stats import ClippingStats
from truetune.training.step import GradientStep, PlainGradientStep, existing_gradients
from truetune.training.terminal import Log

_LEAST_MEMORY_LIMIT = 1 << 27
_HEADROOM = 16  # for records whose gradient is larger than the dummy example's


def gradients_for(
    run: Run, scale: LossScale, log: Log, accountant: Accountant | None = None
) -> GradientStep:
    """Without an `accountant`, a private run's gradients are a trial and must be thrown away."""
    if run.privacy is None:
        is_fp32 = run.settings.model.precision == "fp32"
        products = quick_products(run.model) if is_fp32 else nullcontext()
        fast_paths = partial(_ordinary_pass, run, products)
        return PlainGradientStep(run.model, run.losses_of, run.train, scale, fast_paths)
    engine = build_engine(run.settings.privacy.gradient_method, memory_limit(run))
    accountant = accountant or Accountant(run.privacy)
    stats = ClippingStats(run.mesh.ranks, log, logs_fallbacks=engine.method == "auto")
    return PrivateGradientStep(
        run.model, run.losses_of_a_unit, run.train, engine, accountant, scale.value, stats
    )


@contextmanager
def _ordinary_pass(run: Run, products: AbstractContextManager[object]) -> Iterator[None]:
    """Its shapes keep changing, and cuDNN's attention would plan anew for each."""
    cuda = torch.backends.cuda
    is_usual = (
        cuda.flash_sdp_enabled() and cuda.mem_efficient_sdp_enabled() and cuda.math_sdp_enabled()
    )
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(others) if is_usual else nullcontext(), fused_layers(run.model, products):
        yield


def memory_limit(run: Run) -> float | None:
    """Returns the most bytes that a traced pass may keep of its examples' gradients.

    Without checkpointing there is no limit, as they only take the memory that activations give up.
    """
    settings = run.settings
    if (asked := settings.privacy.clipping_memory) is not None:
        return asked * 2**30
    if not (settings.privacy.enabled and settings.model.gradient_checkpointing):
        return None
    # A trained weight also has a gradient, and two slots in AdamW.
    held = sum(w.nbytes * (4 if w.requires_grad else 1) for w in run.model.parameters())
    limit, device = held / run.mesh.shard_count / 10, run.mesh.ranks.device
    if device.type == "cuda":  # A second pass is a waste while most of the card is empty.
        card = torch.cuda.get_device_properties(device).total_memory
        limit = max(limit, (card - held / run.mesh.shard_count) / 4)
    return max(limit, _LEAST_MEMORY_LIMIT)


def loss_scale_for(run: Run) -> LossScale:
    """A collective. Tries fp16's scales on a dummy example, so that no record decides the scale."""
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
