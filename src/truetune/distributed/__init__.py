"""Starts the processes of one job and adds tensors over them, without knowing any model."""
