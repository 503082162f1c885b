"""The training step, the loop around it, and opening and resuming a run."""
