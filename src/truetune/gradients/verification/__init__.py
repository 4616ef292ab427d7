"""This room compares the trace with the reference."""
