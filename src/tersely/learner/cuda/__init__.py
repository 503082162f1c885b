"""The learner's CUDA path: compiled layers and fused log-probs."""
