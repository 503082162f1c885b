"""The learner's CUDA path: its scorer, and fused log-probs."""
