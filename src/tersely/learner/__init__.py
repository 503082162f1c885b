"""Updating a model: log-probs, gradients, the optimiser, sharding and checkpoints."""
