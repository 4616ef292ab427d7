"""This room holds the rules for backward operators that would sum over examples.

Each function gives the operator's result with placeholders in it, or None if this call is no such
sum. Ordinary tensors in a result are tainted by the operator's taint rule.
"""

from truetune.gradients.tracing.grad_rules import layers, products, tables
from truetune.gradients.tracing.grad_rules.registry import GRAD_RULES, GradContext

__all__ = ["GRAD_RULES", "GradContext", "layers", "products", "tables"]
