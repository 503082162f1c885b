"""Sampling from vLLM servers, and keeping their weights current."""
