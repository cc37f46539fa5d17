"""A benchmark of a user's own tasks, from a tasks.yaml."""
