"""Training on several ranks with FSDP2. Rank 0 runs the step, and every rank holds a shard."""
