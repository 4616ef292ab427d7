"""This room holds fused layers and kernel swaps, which change time and memory but no result."""
