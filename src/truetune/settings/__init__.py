"""Typed, frozen settings, and their translation from flags and YAML. Nothing here imports torch."""
