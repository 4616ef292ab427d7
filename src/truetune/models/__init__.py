"""Loads, adapts, runs and saves Hugging Face models."""
