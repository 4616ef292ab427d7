"""Sampling, noise, accounting and the privacy statement. Nothing here knows a model."""
