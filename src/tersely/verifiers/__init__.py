"""What decides whether a response is correct."""
