"""This room tracks taints, to find every example's gradient in one pass over a batch."""
