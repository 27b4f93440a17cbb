"""From the options `errors` and `clusters` to a kind of error."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxcal.core.arrays import check_choice
from jaxcal.inference.errors.base import Errors
from jaxcal.inference.errors.clustered import Clustered
from jaxcal.inference.errors.sandwich import Sandwich
from jaxcal.inference.errors.serial import Serial

KINDS: dict[str, Any] = {kind.name: kind for kind in (Sandwich, Serial, Clustered)}


def read_errors(errors: str | None, clusters: np.ndarray | None, used: Any = True) -> Errors | None:
    """None for the model's own errors. `clusters` has each observation's number, counted from 0."""
    if errors is not None:
        check_choice(errors, "errors", ("model", *KINDS))
    if clusters is None:
        if errors == Clustered.name:
            raise ValueError('errors="clustered" needs clusters, a label for each observation.')
        return None if errors in (None, "model") else KINDS[errors]()
    if errors not in (None, Sandwich.name, Clustered.name):
        raise ValueError(
            f"clusters allows any dependence within each cluster, so it cannot be combined with "
            f"errors={errors!r}. Give one of them."
        )
    if len(np.unique(clusters[np.broadcast_to(used, clusters.shape)])) < 2:
        raise ValueError(
            "clusters has a single label, but the errors come from the scatter between clusters. "
            'Give several (30 or more serve best), or for one series, pass errors="serial".'
        )
    return Clustered(clusters.ravel(), int(clusters.max()) + 1)
