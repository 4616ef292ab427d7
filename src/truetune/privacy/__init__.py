"""Holds the sampling, noise, accounting, statement and release, none of which knows a model."""
