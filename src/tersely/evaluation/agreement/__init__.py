"""Measuring without golds: the original model's own answers take their place."""
