"""A linear model as a least-squares problem, solved directly."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import scipy
from numpy.typing import ArrayLike

from jaxcal.core.arrays import as_array, squeezed
from jaxcal.core.frames import column_labels
from jaxcal.core.model import Model, Traits
from jaxcal.core.new_inputs import columns_in_order, input_labels
from jaxcal.core.observations import missing_inputs, missing_values
from jaxcal.core.parameters import MAX_PARAMETERS, Node, Parameters
from jaxcal.core.solution import Solution
from jaxcal.fitting.build import build_problem, check_labels, without_gaps
from jaxcal.fitting.covariance import solution_at
from jaxcal.fitting.families.base import Minimum
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.terms import Curve, Terms
from jaxcal.numerics.derivatives import forward_columns
from jaxcal.numerics.linear import solve_linear
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.fingerprint import fingerprint


def linear_model(design: ArrayLike, theta: PyTree) -> Any:
    return design @ theta


def build_linear(
    design: Any, y: ArrayLike, names: object, options: FitOptions
) -> tuple[LeastSquares, np.ndarray | None]:
    """The problem, and the elements whose inputs are missing."""
    check_labels(design, y, options, "X")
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
    names = _read_names(columns if names is None else names, p)
    gaps = missing_values(data, y, "y", options.nan_policy)
    given = np.ma.asarray(design)[:, None] if is_vector else design
    matrix, lost = missing_inputs(matrix, given, (True,), (n,), options.nan_policy, "X")
    parameters = Parameters(Node("array", (p,)), names, "theta", tuple(range(p)))
    key = fingerprint(linear_model, None, None, "float64").key
    traits = Traits((n,), False, forward_columns, (True,))
    labels = input_labels(design, columns or ())
    model = Model(linear_model, key, parameters, "float64", traits, labels=labels)
    observations = without_gaps(data, gaps, lost, "float64")
    problem, _ = build_problem(model, matrix, observations, np.zeros(p), None, options)
    return problem, None if lost is None else lost.reshape(data.shape)


def _read_names(names: Any, count: int) -> tuple[str, ...]:
    if names is None:
        return tuple(f"theta[{i}]" for i in range(count))
    names = (names,) if isinstance(names, str) else tuple(map(str, names))
    if len(set(names)) != len(names) or len(names) != count:
        raise ValueError(f"names must give a distinct name to each of the {count} columns of X.")
    return names


def solve_directly(problem: LeastSquares) -> Solution:
    observed, cutoff = problem.observed, problem.accuracy.cutoff
    white, count = problem.family.whitener(observed, None), observed.used_count
    theta, residuals, root, scale = solve_linear(white(problem.x.T).T, white(observed.y), cutoff)
    dof = count - root.determined.sum()
    # BLAS scales as it sums, so the errors are right even where the squares overflow or underflow.
    length = np.float64(scipy.linalg.blas.dnrm2(residuals))
    curve = Curve(problem.x @ theta, problem.x.T)
    terms = None if problem.errors is None else Terms(white(curve.columns), residuals)
    minimum = Minimum(curve, None, root, length, count, dof, terms, None)  # type: ignore[arg-type]
    with np.errstate(over="ignore", invalid="ignore"):
        solution = solution_at(problem, observed, minimum, theta, scale, length**2 / 2)
    solution = solution._replace(details=solution.details._replace(curve=curve))
    return jax.tree.map(lambda leaf: leaf[()], solution)  # numbers, in place of arrays with no axis


def design_like(design: ArrayLike, model: Model) -> np.ndarray:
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
