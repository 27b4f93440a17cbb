"""From a fit's minimum to its covariance, in NumPy or JAX."""

from __future__ import annotations

import numpy as np

from jaxcal.core.solution import Components, Solution
from jaxcal.core.status import Status
from jaxcal.fitting.data import FitData
from jaxcal.fitting.families.base import Minimum, NoiseEstimate, leverage
from jaxcal.fitting.terms import Observed
from jaxcal.inference.errors.base import Errors, Scores, Variance, square_root
from jaxcal.numerics.namespace import AnyArray, namespace

_FULL_LEVERAGE = 1 - 1e-6


def solution_at(
    data: FitData,
    observed: Observed,
    minimum: Minimum,
    theta: AnyArray,
    scale: AnyArray,
    value: AnyArray,
) -> Solution:
    """A converged solution, whose details lack the curve."""
    xp, root = namespace(theta), minimum.root
    noise = data.family.estimate_noise(observed, minimum)
    details, components = noise.details, noise.components
    if data.prior is not None or observed.pool.axis:
        details = details._replace(hat_factor=root.factor)
    # Where the host gets the curve, it adds them more cheaply.
    if components is None and not data.detailed:
        whole = details._replace(weighting=minimum.weighting, curve=minimum.curve)
        components = data.family.components(observed, whole, root)
    solution = Solution(
        theta=theta,
        status=np.int32(Status.CONVERGED),
        steps=np.int32(0),
        value=value,
        cov_factor=root.basis,
        determined=root.determined,
        scale=scale,
        null_space_tolerance=xp.asarray(data.accuracy.cutoff**0.5, theta.dtype),
        noise=noise.factor,
        dof=noise.t_dof,
        profile_scale=xp.full_like(theta, noise.factor**2),
        details=details,
        components=components,
    )
    if data.prior is None and data.errors is None and noise.information is None:
        if noise.hessian is None:
            return solution
        return solution._replace(profile_scale=solution.profile_scale * noise.hessian)
    return _with_sandwich(solution, data, observed, minimum, noise)


def _with_sandwich(
    solution: Solution, data: FitData, observed: Observed, minimum: Minimum, noise: NoiseEstimate
) -> Solution:
    """The covariance `A⁻¹ (S + P) A⁻¹`, for the information `A`, the variance `S` of the data's
    gradient, and the precision `P` of any prior. All are in the coordinates of the scores."""
    xp, root = namespace(solution.theta), minimum.root
    basis = root.factor
    identity = xp.eye(len(basis), dtype=basis.dtype)
    information = identity if noise.information is None else noise.information
    of_prior = (
        0 if data.prior is None else observed.pool.joined_matrix(data.prior.precision_in(basis))
    )
    if data.errors is None:
        of_data = noise.factor**2 * (information - of_prior)
    else:
        of_data, dof = _empirical_variance(data.errors, observed, minimum, noise)
        solution = solution._replace(dof=dof, components=None)
    cov_factor = basis @ xp.linalg.solve(information, square_root(of_data + of_prior))

    # A profile holds the nuisance, so its curvature is the objective's own.
    hessian = 1 if noise.hessian is None else noise.hessian
    inverse = xp.linalg.inv(hessian) if xp.ndim(hessian) else identity / hessian
    along_profile = (basis @ inverse * basis).sum(axis=1)
    is_known = xp.isfinite(of_data).all() & (solution.dof > 0)
    if data.prior is not None and solution.components is None and not data.family.group_count:
        # The prior's part of a variance is known, so only the data's part calls for Student's t.
        roots = square_root(of_data), square_root(of_prior)
        parts = [basis @ xp.linalg.solve(information, own) for own in roots]
        dofs = xp.stack([solution.dof, xp.full_like(solution.dof, np.inf)])
        most = xp.where(is_known, np.inf, solution.dof)
        solution = solution._replace(components=Components(xp.stack(parts), dofs), dof=most)
    return solution._replace(
        cov_factor=xp.where(root.determined, cov_factor, root.basis),
        noise=xp.where(is_known, xp.ones_like(noise.factor), np.nan),
        profile_scale=(cov_factor**2).sum(axis=1) / xp.where(along_profile > 0, along_profile, 1),
    )


def _empirical_variance(
    errors: Errors, observed: Observed, minimum: Minimum, noise: NoiseEstimate
) -> Variance:
    xp, columns, root = namespace(minimum.length), minimum.terms.columns, minimum.root
    values = minimum.scores if noise.scores is None else noise.scores
    # The fit passes through an observation of full leverage, so only the model can tell its noise.
    leverages = leverage(columns, root)
    is_alone = leverages > _FULL_LEVERAGE
    values = xp.where(is_alone, root.factor.T @ columns * noise.factor, values)
    leverages = xp.where(is_alone, 0, leverages)
    if observed.multiplicity is not None:
        values = values * xp.sqrt(observed.for_each_part(observed.multiplicity))

    # One observation has both parts of an element, or in a series, all elements of one time.
    shape = observed.parts, errors.observations_in(observed.shape), -1
    scores = Scores(
        values=values.reshape(len(values), *shape).sum(axis=(1, 3)),
        used=observed.used_parts.reshape(shape).any(axis=(0, 2)),
        leverage=leverages.reshape(shape).mean(axis=(0, 2)),
        rank=leverages.sum() if observed.pool.axis else minimum.count - minimum.dof,
    )
    matrix, dof = errors.variance(scores)
    return Variance(observed.pool.joined_matrix(matrix), dof)
