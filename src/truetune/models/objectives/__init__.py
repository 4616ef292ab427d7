"""Computes the loss of each example, by a task or by a user's own code."""
