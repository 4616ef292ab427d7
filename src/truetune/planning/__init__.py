"""Previews a run and simulates its memory without any weights, for `truetune plan`."""
