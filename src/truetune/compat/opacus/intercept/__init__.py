"""Finds each example's gradient in a loop that only ever sees whole batches."""
