"""Critique-GRPO: its refiner, its prompts, and the check for answers that leak from a critique."""
