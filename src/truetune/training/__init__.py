"""One plan of steps and one loop, for ordinary and private runs."""
