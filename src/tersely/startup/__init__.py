"""What is decided before the first step: the CUDA path or the plain one, and the memory plan."""
