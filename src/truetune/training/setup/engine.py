"""Chooses how a run computes each step's gradient."""

from contextlib import nullcontext
from functools import partial

from truetune.gradients.api import build_engine
from truetune.gradients.engine import GradientEngine
from truetune.gradients.fused.cpu_matmul import quick_products
from truetune.gradients.fused.kernels import fused_layers
from truetune.training.optim.loss_scale import LossScale
from truetune.training.private.accountant import Accountant
from truetune.training.private.step import PrivateGradientStep
from truetune.training.run import Run
from truetune.training.stats import ClippingStats
from truetune.training.step import GradientStep, PlainGradientStep
from truetune.training.terminal import Log

_LEAST_MEMORY_LIMIT = 1 << 27


def gradients_for(
    run: Run, scale: LossScale, log: Log, accountant: Accountant | None = None
) -> GradientStep:
    """Without an `accountant`, a private run's are for a trial and must be thrown away."""
    if run.privacy is None:
        is_fp32 = run.settings.model.precision == "fp32"
        products = quick_products(run.model) if is_fp32 else nullcontext()
        fast_paths = partial(fused_layers, run.model, products)
        return PlainGradientStep(run.model, run.losses_of, run.train, scale, fast_paths)
    engine, accountant = engine_for(run), accountant or Accountant(run.privacy)
    stats = ClippingStats(run.mesh.ranks, log, logs_fallbacks=engine.method == "auto")
    return PrivateGradientStep(
        run.model, run.losses_of_a_unit, run.train, engine, accountant, scale.value, stats
    )


def engine_for(run: Run) -> GradientEngine:
    return build_engine(run.settings.privacy.gradient_method, memory_limit(run))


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
    return max(held / run.mesh.shard_count / 10, _LEAST_MEMORY_LIMIT)
