"""One fit of many data sets that share some parameters, and their noise level.

The curvature has a small block for each data set's own parameters, and dense rows for the shared
ones. Each block is eliminated by solving that data set alone (variable projection; Kaufman, 1975),
so the search is in the shared parameters, and time and memory are linear in the number of sets.
"""
