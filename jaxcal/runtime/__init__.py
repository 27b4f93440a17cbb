"""Tracing, compiling and running: single solves and batches, on any devices."""
