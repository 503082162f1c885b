"""Setting a run up: checking it, planning its memory, opening its learner and sampler, and its record."""
