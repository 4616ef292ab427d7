"""Fused layers and kernel swaps. They change time and memory, never a result."""
