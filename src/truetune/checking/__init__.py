"""Compare a set-up with the plain loop, and say what is wrong with it."""
