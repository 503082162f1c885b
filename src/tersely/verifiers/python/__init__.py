"""The verifier for Python.

A model's code and the tests run in two sandboxes, joined by a pipe that carries only data. So the code cannot
see the tests, change them, or say that they passed.
"""
