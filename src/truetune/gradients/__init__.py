"""This room computes the clipped per-example gradients of any model."""
