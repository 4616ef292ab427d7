"""A step of a run that is too large for this machine, on tensors that hold no values."""
