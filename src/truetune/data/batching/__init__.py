"""Turns tokenised examples into padded micro-batches."""
