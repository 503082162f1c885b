"""The built-in sampler: one scheduler and block manager, and a model runner for each path."""
