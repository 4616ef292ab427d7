"""From settings, a model and records to a run that is ready to start."""
