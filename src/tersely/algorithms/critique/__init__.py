"""Critique-GRPO: its refiner, its prompts, and the guard against leaked answers."""
