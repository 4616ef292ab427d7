"""Compares the trace with the reference."""
