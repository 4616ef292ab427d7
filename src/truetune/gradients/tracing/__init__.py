"""Taint tracking, which finds every example's gradient in one pass over a batch."""
