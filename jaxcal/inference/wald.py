"""Covariances and intervals from the curvature at the estimate."""

from __future__ import annotations

import numbers

import numpy as np
import scipy

from jaxcal.core.bounds import Box
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.numerics.namespace import AnyArray

Limits = tuple[np.ndarray, np.ndarray]  # low and high


def check_level(level: object) -> float:
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


def critical_value(level: float, dof: AnyArray) -> AnyArray:
    """The two-sided quantile of Student's t: the normal one where `dof` is infinite."""
    tail = (1 + check_level(level)) / 2
    distinct, index = np.unique(dof, return_inverse=True)
    student = scipy.special.stdtrit(distinct, tail)
    values = np.where(np.isinf(distinct), scipy.special.ndtri(tail), student)
    return np.where(distinct > 0, values, np.inf)[index].reshape(np.shape(dof))[()]


def wald_interval(value: AnyArray, stderr: AnyArray, level: float, dof: AnyArray) -> Limits:
    """`value ± t · stderr`. `dof` has the leading axes of `value`: those of a batch, or all."""
    critical = critical_value(level, dof)
    critical = np.reshape(critical, np.shape(dof) + (1,) * (np.ndim(value) - np.ndim(dof)))
    with np.errstate(invalid="ignore"):
        half = np.where(stderr == 0, 0, critical) * stderr
        return value - half, value + half


def covariance(solution: Solution) -> np.ndarray:
    """Of the free parameters. An undetermined one has infinite variance, and NaN beside it."""
    root = solution.cov_factor * solution.determined[..., None, :]
    matrix = root @ root.swapaxes(-1, -2) * np.asarray(solution.noise)[..., None, None] ** 2
    unknown = np.isinf(standard_errors(solution))
    matrix[unknown[..., None] | unknown[..., None, :]] = np.nan
    matrix[unknown[..., None] & np.eye(unknown.shape[-1], dtype=bool)] = np.inf
    return matrix


def inside(bounds: Box | None, *values: np.ndarray) -> tuple[np.ndarray, ...]:
    return values if bounds is None else tuple(np.clip(value, *bounds) for value in values)
