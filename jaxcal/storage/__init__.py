"""Files, checkpoints, and the records of what results are made of.

A record is dicts and lists of plain values and arrays, under the names that docs/format.md lists.
Those names are a promise to later releases, and the classes' own are not.
"""
