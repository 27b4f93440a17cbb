"""The solver loops, and solving from several starts."""
