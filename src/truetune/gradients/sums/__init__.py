"""Backward operators that would sum over examples, and what they return instead.

Each function gives the operator's result with placeholders in it, or None if this call is no such
sum. Ordinary tensors in a result are marked by the operator's ownership rule.
"""

from truetune.gradients.sums import layers, products, tables
from truetune.gradients.sums.registry import SUMS, Batch

__all__ = ["SUMS", "Batch", "layers", "products", "tables"]
