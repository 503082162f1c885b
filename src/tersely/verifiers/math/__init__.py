"""The maths verifier: extracting the final answer, and comparing it with the gold."""
