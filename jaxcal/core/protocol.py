"""The seam between the two kinds of estimation and everything that is written once for both."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from jax import Array

from jaxcal.core.model import Model
from jaxcal.numerics.curvature import add_up
from jaxcal.numerics.namespace import every, namespace


class Components(NamedTuple):
    """The parts of a covariance whose sizes were estimated apart, such as those of noise groups."""

    roots: Any  # (parts, p, any): each part is proportional to its root times the transpose
    dof: Any  # (parts,)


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
    dof: Any  # of Student's t, unless there are `components`; infinite for the normal law
    rise: Any  # twice the rise of the objective at one standard error, for each parameter
    details: Any  # whatever else this kind of problem reports
    components: Components | None = None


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
    def y(self) -> Any:
        """The observations."""

    @property
    def work(self) -> int:
        """About how many numbers one step works out. None of a black box's count."""

    @property
    def footprint(self) -> int:
        """About how many numbers a solve holds at once."""

    @property
    def in_cache(self) -> int:
        """How many such problems fit a core's cache together: a power of two."""

    @property
    def is_small(self) -> bool:
        """Whether a step's operations take less time than handing them to threads would."""

    @property
    def careful(self) -> bool:
        """A field. If false, a solve may end with `NEEDS_CARE` where it meets rare trouble."""

    @property
    def depends_on_path(self) -> bool:
        """Whether a few such problems have estimates that rounding on the way can change."""

    def undivided(self) -> Self:
        """This problem whole, where its parts lie on several devices."""

    def solve(self, max_steps: Array) -> Solution:
        """The estimate and its uncertainty."""

    def descend(self, solution: Solution, max_steps: Array) -> tuple[Array, Array, Array, Array]:
        """Minimise the very objective that `solution` minimised: point, status, steps, value."""

    def resample(self, solution: Solution, key: Array) -> Self:
        """One bootstrap replicate."""

    def score(self, solution: Solution) -> Array:
        """A number by which solutions from different starts compare: the least is best.

        Like minus a log-likelihood, it rises by about a half at one standard error.
        """

    def is_exact(self, solution: Solution) -> Array:
        """Whether the objective is as good as zero, so that no other start can do better."""

    def misfits(self, solution: Solution) -> Array:
        """Whether the data hold structure that `solution` misses, and a far start might find."""

    def is_singular_at_start(self) -> Array:
        """Whether the Jacobian has lost rank there."""


class Target(Protocol):
    """Something to predict from an estimate. A pytree."""

    def measure(self, problem: Any, solution: Solution) -> tuple[Array, Array]:
        """Its value and standard error."""


def standard_errors(solution: Solution, gradients: Any = None) -> Any:
    """The errors of the free parameters, or of quantities with these `gradients` (a row each).

    Infinite for whatever depends on a direction that the data leave open. Works from the root of
    the covariance, which avoids cancellation, in NumPy or JAX and over leading batch axes.
    """
    xp = namespace(solution.basis, gradients)
    usual = xp is np and gradients is None and every(solution.determined)
    if usual and every(np.isfinite(solution.noise)):
        # Without open directions the masks below are not needed, and they cost as much as a solve.
        if solution.basis.ndim == 2:
            # `fit_linear` takes columns of any size, whose squares may not be representable.
            return solution.noise * np.hypot.reduce(solution.basis, axis=1, initial=0)
        errors = np.einsum("...ij,...ij->...i", solution.basis, solution.basis)
        return np.multiply(np.sqrt(errors, errors), solution.noise[..., None], errors)
    if gradients is None:
        along, size = solution.basis, 1 / solution.scale**2
    else:
        along = gradients @ solution.basis
        size = ((gradients / solution.scale[..., None, :]) ** 2).sum(-1)
    closed, open_ = (
        _sum_of_squares(along, mask) for mask in (solution.determined, ~solution.determined)
    )
    noise, slack = (xp.asarray(part)[..., None] for part in (solution.noise, solution.slack))
    unknown = (open_ > slack**2 * size) | (~xp.isfinite(noise) & (size > 0))
    return xp.where(unknown, np.inf, xp.sqrt(closed) * xp.where(xp.isfinite(noise), noise, 0))


def degrees_of_freedom(solution: Solution, gradients: Any = None) -> Any:
    """Those of Student's t, for what `standard_errors` gives: one for all, or one for each.

    With `s` a component's share of a variance and `ν` its degrees of freedom, the estimated
    variance scatters by `Σ s²/ν` (Satterthwaite, 1946). The weights' errors inflate the true one by
    `4 Σ s(1 - s)/ν` (Meier, 1953), which widens a 95% interval as `1.65 Σ s(1 - s)/ν` would.
    """
    if solution.components is None:
        return solution.dof
    roots, dof = solution.components.roots, solution.components.dof
    xp = namespace(roots, gradients)
    along = roots if gradients is None else gradients @ roots
    variances = (along**2).sum(axis=-1)
    total = variances.sum(axis=-2, keepdims=True)
    shares = variances / xp.where(total > 0, total, 1)
    scatter = shares * (shares + 1.65 * (1 - shares)) / xp.where(dof > 0, dof, 1e-9)[..., None]
    return 1 / xp.maximum(scatter.sum(axis=-2), 1 / xp.maximum(solution.dof, 1e-9)[..., None])


def _sum_of_squares(rows: Any, mask: Any) -> Any:
    if isinstance(rows, np.ndarray):
        return np.einsum("...ij,...ij,...j->...i", rows, rows, mask.astype(rows.dtype))
    # As a product of matrices, a batch of small ones would be a slow call to a library.
    return add_up(rows * rows * mask[..., None, :])
