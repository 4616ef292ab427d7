"""From tokenised examples to padded micro-batches."""
