"""Load, adapt and export Hugging Face models, and give each task a loss for each example."""
