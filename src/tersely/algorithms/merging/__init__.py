"""Merging a trained model with its base, a piece at a time."""
