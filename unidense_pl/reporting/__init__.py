"""Figures, logs and score tables."""
