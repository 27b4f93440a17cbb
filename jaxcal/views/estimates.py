"""The parts of the report of one estimate."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from jaxcal.views.digits import correlation
from jaxcal.views.tables import Column

LEVEL = 0.95  # of the intervals and bands in reports and plots
_STRONG = 0.8  # a correlation worth reporting
_LISTED = 6  # correlations


def notes_column(marks: Mapping[str, np.ndarray]) -> Column:
    """For each row, the names of the marks that are true of it."""
    notes = [
        ", ".join(name for name, applies in zip(marks, row, strict=True) if applies)
        for row in zip(*marks.values(), strict=True)
    ]
    return Column("note", notes, form="")


def strong_correlations(corr: np.ndarray, names: Sequence[str]) -> Iterator[tuple[str, str]]:
    rows, columns = np.nonzero(np.triu(np.abs(corr) >= _STRONG, 1))
    order = np.argsort(-np.abs(corr[rows, columns]), kind="stable")
    for rank, k in enumerate(order[:_LISTED]):
        i, j = rows[k], columns[k]
        yield "" if rank else "correlations", f"{correlation(corr[i, j])}  {names[i]}, {names[j]}"
    if len(order) > _LISTED:
        yield "", f"and {len(order) - _LISTED:,} more beyond {_STRONG}"
