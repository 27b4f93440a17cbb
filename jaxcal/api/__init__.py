"""The entry points: check the input, build a problem, run it, and wrap the result."""
