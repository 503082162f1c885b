"""Judging a changed model against its original, from two stored evaluations."""
