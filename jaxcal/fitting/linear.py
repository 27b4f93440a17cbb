"""A linear model as a least-squares problem, solved directly."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import scipy

from jaxcal.core.arrays import as_array, squeezed
from jaxcal.core.frames import column_labels
from jaxcal.core.model import Model, Traits
from jaxcal.core.new_inputs import columns_in_order, input_labels
from jaxcal.core.observations import missing_inputs, missing_values
from jaxcal.core.parameters import MAX_PARAMETERS, Node, Parameters
from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting.build import FitOptions, check_count, check_labels
from jaxcal.fitting.noise import read_noise
from jaxcal.fitting.problem import Curve, FitDetails, LeastSquares
from jaxcal.numerics.derivatives import forward_columns
from jaxcal.numerics.linear import solve_linear
from jaxcal.runtime.fingerprint import fingerprint


def linear_model(design: Any, theta: Any) -> Any:
    return design @ theta


def build_linear(
    design: Any, y: Any, names: Any, sigma: Any, weights: Any, nan_policy: str
) -> tuple[LeastSquares, np.ndarray | None]:
    """The problem, and the elements whose inputs are missing."""
    check_labels(design, y, FitOptions(sigma, weights), "X")
    matrix, data = as_array(design, "X"), as_array(y, "y")
    is_vector = matrix.ndim == 1
    matrix = matrix[:, None] if is_vector else matrix
    if matrix.ndim != 2 or not matrix.size or squeezed(data.shape) != squeezed(matrix.shape[:1]):
        raise ValueError(
            f"X has shape {matrix.shape} and y has shape {data.shape}. X needs a row for each "
            "element of the vector y, and a column for each parameter."
        )
    n, p = matrix.shape
    if p > MAX_PARAMETERS:
        raise ValueError(f"X has {p:,} columns; the limit is {MAX_PARAMETERS:,}.")
    columns = None if is_vector else column_labels(design, "X")
    names = columns if names is None else names
    names = (
        tuple(f"theta[{i}]" for i in range(p))
        if names is None
        else tuple(map(str, [names] if isinstance(names, str) else names))
    )
    if len(set(names)) != len(names) or len(names) != p:
        raise ValueError(f"names must give a distinct name to each of the {p} columns of X.")
    gaps = missing_values(data, y, "y", nan_policy)
    matrix, lost = missing_inputs(
        matrix,
        np.ma.asarray(design)[:, None] if is_vector else design,
        (True,),
        (n,),
        nan_policy,
        "X",
    )
    if lost is not None:
        lost = lost.reshape(data.shape)
        gaps = lost if gaps is None else gaps | lost
    if gaps is not None:
        data[gaps] = np.nan
    noise, _ = read_noise(data, None if gaps is None else ~gaps, "float64", sigma, weights)
    parameters = Parameters(Node("array", (p,)), names, "theta", tuple(range(p)))
    key = fingerprint(linear_model, None, None, "float64").key
    model = Model(
        linear_model, key, parameters, "float64", Traits((n,), False, forward_columns, (True,))
    ).labelled(input_labels(design, columns or ()))
    problem = LeastSquares(
        model, matrix, data, noise, np.zeros(p), None, omit=gaps is not None, detailed=True
    )
    check_count(problem)
    return problem, lost


def solve_directly(problem: LeastSquares) -> Solution:
    white, y, cutoff = problem.whitener(None), problem.y.ravel(), problem.accuracy.cutoff
    theta, residuals, root, scale = solve_linear(white(problem.x.T).T, white(y), cutoff)
    count = np.float64(len(y) if white.used is None else white.used.sum())
    # BLAS scales as it sums, so the errors are right even where the squares overflow or underflow.
    length, dof = np.float64(scipy.linalg.blas.dnrm2(residuals)), count - root.determined.sum()
    sigma = length / np.sqrt(dof) if dof else np.float64(np.nan)
    known = problem.noise.form.known
    noise = np.float64(1) if known else sigma
    with np.errstate(over="ignore"):
        rss, rise = length**2, np.full(len(theta), noise**2)
    curve = Curve(problem.x @ theta, problem.x.T)
    return Solution(
        theta=theta,
        status=np.int32(Status.CONVERGED),
        steps=np.int32(0),
        value=rss / 2,
        cov_factor=root.basis,
        determined=root.determined,
        scale=scale,
        null_space_tolerance=np.sqrt(cutoff),
        noise=noise,
        dof=np.float64(math.inf) if known else dof,
        profile_scale=rise,
        details=FitDetails(rss, count, dof, sigma, dof, white.log_det(len(y)), None, curve),
    )


def design_like(design: Any, model: Model) -> np.ndarray:
    """New rows of a design matrix, whose columns are matched by name where they can be."""
    names = model.parameters.names
    # With one parameter, the labels of a vector are those of its rows.
    if len(names) > 1 or len(getattr(design, "shape", ())) > 1:
        design = columns_in_order(design, names, model.labels.columns)
    matrix = as_array(design, "x")
    matrix = matrix[:, None] if matrix.ndim == 1 and len(names) == 1 else matrix
    if matrix.shape[-1:] != (len(names),):
        raise ValueError(f"x has shape {matrix.shape}, but needs the {len(names)} columns of X.")
    return matrix
