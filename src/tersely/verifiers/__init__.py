"""The verifiers, which decide whether a response is correct."""
