"""Recipes, hardware profiles, and the config that they resolve to."""
