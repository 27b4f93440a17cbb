"""The seam between the two kinds of estimation and everything that is written once for both."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from jax import Array

from jaxcal.problem.model import Model


class Solution(NamedTuple):
    """What a solve returns, over the free parameters.

    The covariance is `noise² B Bᵀ`, for `B` the determined columns of `basis`. The other columns
    are the directions that the data leave open.
    """

    theta: Any
    status: Any
    steps: Any
    value: Any  # the objective
    basis: Any
    determined: Any
    scale: Any  # the effect of each parameter on the data, by which directions are compared
    slack: Any  # how far a direction may lean into the open ones and still count as determined
    noise: Any
    dof: Any  # of Student's t; infinite for the normal law
    rise: Any  # twice the rise of the objective at one standard error, for each parameter
    details: Any  # whatever else this kind of problem reports


class Problem(Protocol):
    """A frozen dataclass and a pytree, whose methods are pure JAX."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]

    @property
    def model(self) -> Model: ...

    @property
    def start(self) -> Any:
        """All parameters as one vector, the fixed ones included."""

    @property
    def bounds(self) -> Any:
        """Lower and upper limits of the free parameters, or None."""

    @property
    def lanes(self) -> int:
        """How many such problems are best solved side by side, under `vmap`."""

    def solve(self, max_steps: Array) -> Solution:
        """The estimate and its uncertainty."""

    def descend(self, solution: Solution, max_steps: Array) -> tuple[Array, Array, Array, Array]:
        """Minimise the very objective that `solution` minimised: point, status, steps, value."""

    def resample(self, solution: Solution, key: Array) -> Self:
        """One bootstrap replicate."""
