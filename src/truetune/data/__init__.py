"""Turns files into records, tokenised examples and micro-batches."""
