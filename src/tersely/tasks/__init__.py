"""A task, which is a set of problems with its verifier and prompts, and how its problems are split."""
