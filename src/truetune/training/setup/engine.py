"""Chooses the gradient engine of a private run."""

from truetune.gradients.api import build_engine
from truetune.gradients.engine import GradientEngine
from truetune.training.run import Run

_LEAST_MEMORY_LIMIT = 1 << 27


def engine_for(run: Run) -> GradientEngine:
    return build_engine(run.settings.privacy.gradient_method, memory_limit(run))


def memory_limit(run: Run) -> float | None:
    """The most bytes that a traced pass may keep of its examples' gradients.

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
