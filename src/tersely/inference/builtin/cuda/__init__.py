"""The CUDA path: a model runner made of Triton kernels and CUDA graphs."""
