"""Verifiers of structured replies: JSON and tool calls."""
