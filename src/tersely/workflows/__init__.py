"""Whole jobs, as the package and the command offer them."""
