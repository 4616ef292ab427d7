"""Scores for a saved model on a file of records."""
