"""Ownership rules: where each operator puts the examples of its operands."""

from truetune.gradients.tracing.taint_rules import (
    arithmetic,
    indexing,
    layers,
    masks,
    shapes,
)
from truetune.gradients.tracing.taint_rules.registry import mark_of

__all__ = ["arithmetic", "indexing", "layers", "mark_of", "masks", "shapes"]
