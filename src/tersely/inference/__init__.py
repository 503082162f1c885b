"""Sampling from a model: the built-in sampler, transformers, vLLM servers and chat endpoints."""
