"""What a solve returns, and the standard errors that follow from it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxcal.numerics.curvature import add_up
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace


class Components(NamedTuple):
    """The parts of a covariance whose sizes were estimated apart, such as those of noise groups."""

    roots: AnyArray  # (parts, p, any): each part is proportional to its root times the transpose
    dof: AnyArray  # (parts,)
    # Where one estimate, such as a correlation, moves all parts together: the standard error of each
    # part's log variance that this causes, signed, and divided by √2.
    slopes: AnyArray = None


class Solution(NamedTuple):
    """What a solve returns, over the free parameters.

    The covariance is `noise² B Bᵀ`, for `B` the determined columns of `cov_factor`. Its other
    columns span the null space: the directions in which the data do not determine the parameters.
    """

    theta: AnyArray
    status: AnyArray
    steps: AnyArray
    value: AnyArray  # the objective
    cov_factor: AnyArray
    determined: AnyArray
    scale: AnyArray  # the effect of each parameter on the data, by which directions are compared
    # A quantity is identified if the share of its gradient in the null space is below this.
    null_space_tolerance: AnyArray
    noise: AnyArray
    dof: AnyArray  # of Student's t, unless there are `components`; infinite for the normal law
    profile_scale: AnyArray  # twice the rise of each parameter's profile at one standard error
    details: PyTree  # whatever else this kind of problem reports
    components: Components | None = None


def standard_errors(solution: Solution, gradients: AnyArray = None) -> AnyArray:
    """The errors of the free parameters, or of quantities with these `gradients` (a row each).

    Infinite for whatever depends on a direction that the data leave open. Works from the root of
    the covariance, which avoids cancellation, in NumPy or JAX and over leading batch axes.
    """
    xp = namespace(solution.cov_factor, gradients)
    usual = xp is np and gradients is None and solution.determined.all()
    if usual and np.isfinite(solution.noise).all():
        # Without open directions the masks below are not needed, and they cost as much as a solve.
        if solution.cov_factor.ndim == 2:
            # `fit_linear` takes columns of any size, whose squares may not be representable.
            return solution.noise * np.hypot.reduce(solution.cov_factor, axis=1, initial=0)
        errors = np.einsum("...ij,...ij->...i", solution.cov_factor, solution.cov_factor)
        return np.multiply(np.sqrt(errors, errors), solution.noise[..., None], errors)
    if gradients is None:
        along, size = solution.cov_factor, 1 / solution.scale**2
    else:
        along = gradients @ solution.cov_factor
        size = ((gradients / solution.scale[..., None, :]) ** 2).sum(-1)
    variance = _sum_of_squares(along, solution.determined)
    in_null_space = _sum_of_squares(along, ~solution.determined)
    noise = xp.asarray(solution.noise)[..., None]
    tolerance = xp.asarray(solution.null_space_tolerance)[..., None]
    unknown = (in_null_space > tolerance**2 * size) | (~xp.isfinite(noise) & (size > 0))
    return xp.where(unknown, np.inf, xp.sqrt(variance) * xp.where(xp.isfinite(noise), noise, 0))


def degrees_of_freedom(solution: Solution, gradients: AnyArray = None) -> AnyArray:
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
    if solution.components.slopes is not None:
        together = (shares * solution.components.slopes[..., None]).sum(axis=-2) ** 2
        return 1 / (xp.minimum(together, 1) + 1 / xp.maximum(solution.dof, 1e-9)[..., None])
    scatter = shares * (shares + 1.65 * (1 - shares)) / xp.where(dof > 0, dof, 1e-9)[..., None]
    with np.errstate(divide="ignore"):
        return 1 / xp.maximum(scatter.sum(axis=-2), 1 / xp.maximum(solution.dof, 1e-9)[..., None])


def _sum_of_squares(rows: AnyArray, mask: AnyArray) -> AnyArray:
    if isinstance(rows, np.ndarray):
        return np.einsum("...ij,...ij,...j->...i", rows, rows, mask.astype(rows.dtype))
    # As a product of matrices, a batch of small ones would be a slow call to a library.
    return add_up(rows * rows * mask[..., None, :])
