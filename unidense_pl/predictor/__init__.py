"""A user's task: `adapt`, the refiner, task files, `predict`, `evaluate` and `export`."""
