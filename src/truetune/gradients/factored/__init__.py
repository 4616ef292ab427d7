"""This room keeps per-example gradients as factors, and computes their ghost norms."""
