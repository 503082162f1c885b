"""Measuring a model on a set of problems."""
