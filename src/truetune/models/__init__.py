"""Loads, adapts and saves Hugging Face models, and gives each task a loss for each example."""
