"""Per-example gradients kept as factors, and their ghost norms."""
