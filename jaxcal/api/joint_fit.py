"""`fit_many` with shared parameters."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxcal.core.parameters import Parameters
from jaxcal.fitting.build import MAX_JACOBIAN
from jaxcal.fitting.joint.problem import JointProblem
from jaxcal.fitting.rows import Rows


def read_shared(shared: Any) -> tuple[Any, ...]:
    if shared is None:
        return ()
    return (shared,) if isinstance(shared, str) else tuple(shared)


def shared_mask(names: tuple[Any, ...], parameters: Parameters) -> tuple[bool, ...]:
    """Which of the free parameters are shared."""
    positions: set[int] = set()
    for name in names:
        covered = set(parameters.covered(name, "shared"))
        if not covered & set(parameters.free):
            raise ValueError(f"{name} is both fixed and shared. Take it out of one of them.")
        positions |= covered
    return tuple(i in positions for i in parameters.free)


def joint_problem(rows: Rows, shared: tuple[bool, ...], starts: np.ndarray | None) -> JointProblem:
    """Where each row has its own start, the shared parameters start at the median of those."""
    model = rows.problem.model
    if rows.ys.size * len(shared) > MAX_JACOBIAN:
        raise ValueError(
            f"ys has {rows.ys.size:,} elements and each row has {len(shared)} free parameters; with "
            f"shared=, their product is limited to {MAX_JACOBIAN:,}. Thin or average the data."
        )
    own, start = rows.whole(), rows.problem.start
    starts = own.get("start") if starts is None else starts
    if starts is not None:
        columns = np.array(model.parameters.free)[list(shared)]
        own["start"] = starts = np.array(starts, float)
        starts[:, columns] = np.nanmedian(starts[:, columns], axis=0)
        start = starts[0]
    return JointProblem.of(rows.problem, own, shared, start)
