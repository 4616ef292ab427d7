"""Reads files into checked examples, each of which depends on its own record alone."""
