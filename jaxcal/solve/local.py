"""What the solver's loops are given, and what they return."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxcal.core.bounds import Box
from jaxcal.numerics.curvature import Curvature
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace

RUNNING = -1
RETRY_WITH_FALLBACKS = 99  # how a solve on the fast path ends when it meets rare trouble
FAR = 30  # a start is far if the first step would be this many times its own size
NEAR = 1e-2  # within this many standard errors of a stationary point, a stall is not a failure


class Search(NamedTuple):
    """Where to start, where to look, and for how long."""

    start: Array
    bounds: tuple[Array, Array] | None
    max_steps: Array
    resume: Resume | None = None


class Accuracy(NamedTuple):
    tolerance: float  # distance to the stationary point at which to stop, in standard errors
    cutoff: AnyArray  # relative size below which a singular value of the Jacobian is noise
    with_fallbacks: bool = True  # as in `Effort`
    smooth: bool = False  # whether the objective is smooth enough to extrapolate the last steps
    polish: bool = False  # whether the fallbacks include quasi-Newton steps after a stall
    # Whether the fast path still tells a search that runs to infinity. A batch may have many,
    # and must end them cheaply. A single fit gains more by compiling less.
    watchful: bool = True


class Local(NamedTuple):
    """The objective near one point."""

    value: Array
    gradient: Array
    curvature: Curvature
    decrement_at_one_se: Array  # gᵀH⁻¹g at one standard error from the optimum
    noise_floor: Array  # the decrement that rounding alone can cause

    @property
    def value_noise(self) -> Array:
        """The change in `value` that rounding alone can cause."""
        eps = float(np.finfo(self.value.dtype).eps)
        of_residuals = namespace(self.value).sqrt(self.noise_floor * self.decrement_at_one_se)
        return 100 * eps * abs(self.value) + 10 * of_residuals


class Outcome(NamedTuple):
    theta: Array
    local: Local
    status: Array
    steps: Array
    kept: PyTree  # what `linearise` returned beside `local`, at `theta`
    polished: Array | None = None  # whether quasi-Newton steps found it, where they were allowed


# Called with a point, and a mask of the parameters whose derivatives are to be taken as zero.
Linearise = Callable[[Array, Array], tuple[Local, PyTree]]
# For an objective that holds a search of its own. Called with what the last point kept, and the
# squared step from there in standard errors, which is infinite if that point is of no use.
Resume = Callable[[PyTree, Array], Linearise]


def generic_direction(like: Array) -> Array:
    """A fixed vector with distinct entries in (0.5, 1.5), which no symmetry of a model preserves."""
    golden_ratio = (1 + 5**0.5) / 2
    return namespace(like).asarray(0.5 + np.arange(1, len(like) + 1) * golden_ratio % 1, like.dtype)


def on_bound(theta: Array, bounds: Box | None) -> Array:
    if bounds is None:
        return namespace(theta).zeros(len(theta), bool)
    return (theta <= bounds[0]) | (theta >= bounds[1])
