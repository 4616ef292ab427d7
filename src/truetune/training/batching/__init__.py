"""Serves the records of a step as micro-batches."""
