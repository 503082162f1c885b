"""The one way from a problem to a graded group: prompt, sample, decode and grade."""
