"""Scores a saved model on a file of records, or adds its predictions to them."""
