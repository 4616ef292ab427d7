"""The optimizer, and what acts on its steps."""
