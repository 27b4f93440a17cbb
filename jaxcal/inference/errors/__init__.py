"""Kinds of error that rest on the observations' own scores, one to a file."""
