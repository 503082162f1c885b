"""The learner's CUDA path: packed attention, compiled layers and fused log-probs."""
