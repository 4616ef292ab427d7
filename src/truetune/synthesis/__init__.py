"""Draws synthetic rows from a trained model, and compares them with the records."""
