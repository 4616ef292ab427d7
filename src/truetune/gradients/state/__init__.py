"""Keeps examples from writing their data into the model."""
