"""Least squares, where each observation's inputs are known."""
