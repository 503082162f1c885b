"""The device, its memory, and the ranks that torchrun starts."""
