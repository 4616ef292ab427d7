"""Scores a saved model on a file of records."""
