"""Few-shot adaptation: the one loop, and predictors for users' own images."""
