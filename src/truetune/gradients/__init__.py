"""Clipped per-example gradients of any model."""

from truetune.gradients.clipped import Clipped, backward_clipped

__all__ = ["Clipped", "backward_clipped"]
