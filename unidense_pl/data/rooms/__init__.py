"""Synthetic rooms that stand in for Taskonomy, which cannot be shipped."""
