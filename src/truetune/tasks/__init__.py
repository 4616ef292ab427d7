"""One class for each task, which says how its records become a loss and its outputs a score."""
