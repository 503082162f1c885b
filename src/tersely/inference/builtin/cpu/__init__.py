"""The plain path: a model runner in torch, tuned for a CPU, that runs on any device."""
