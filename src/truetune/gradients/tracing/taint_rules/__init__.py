"""This room holds the rules that say where each operator puts the examples of its operands."""

from truetune.gradients.tracing.taint_rules import arithmetic, indexing, layers, shapes
from truetune.gradients.tracing.taint_rules.registry import taint_of

__all__ = ["arithmetic", "indexing", "layers", "shapes", "taint_of"]
