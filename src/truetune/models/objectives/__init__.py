"""The loss of each example."""
