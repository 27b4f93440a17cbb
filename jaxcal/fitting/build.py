"""From the arguments of `fit` to a least-squares problem."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxcal.core.arrays import as_array, as_tree, one_row, squeezed
from jaxcal.core.bounds import Box, constrain
from jaxcal.core.labels import check_alignment, check_row_labels
from jaxcal.core.model import Model
from jaxcal.core.new_inputs import input_labels
from jaxcal.core.observations import missing_inputs, missing_values, numbered
from jaxcal.core.parameters import read_start
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.prior import read_prior
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.read_family import Data, like_y, read_family
from jaxcal.fitting.read_input_noise import read_input_noise
from jaxcal.inference.errors.base import Errors
from jaxcal.inference.errors.clustered import Clustered
from jaxcal.inference.errors.read import read_errors
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime.binding import bind
from jaxcal.runtime.indices import check_indices

MAX_JACOBIAN = 10**9  # elements


def build_fit(
    function: Callable[..., Any],
    x: PyTree,
    y: ArrayLike,
    start: PyTree,
    options: FitOptions,
    each_draw: bool = False,
    is_observed: bool = True,
) -> tuple[LeastSquares, tuple[Hashable, ...], np.ndarray | None]:
    """The problem, the labels of its noise groups, and the elements whose inputs are missing."""
    check_labels(x, y, options)
    inputs, data = as_tree(x, "x"), as_array(y, "y", allow_complex=True)
    parameters, vector = read_start(start, function)
    parameters, box = constrain(parameters, vector, options.bounds, options.fixed, options.names)
    gaps = missing_values(data, y, "y", options.nan_policy)
    example = one_row(inputs, len(data), "Regression's x") if each_draw else inputs
    shape = data.shape[each_draw:]
    model = bind(function, parameters, example, vector, options.dtype, each_draw, shape)
    check_output(model, shape, data.dtype.kind == "c")
    inputs, lost = missing_inputs(inputs, x, model.traits.reads, data.shape, options.nan_policy)
    model = model.labelled(input_labels(x))
    observations = without_gaps(data, gaps, lost, options.dtype)._replace(is_observed=is_observed)
    problem, labels = build_problem(model, inputs, observations, vector, box, options)
    check_indices(model, inputs, vector, problem.family.weights.kept(data))
    return problem, labels, lost


def build_problem(
    model: Model, x: PyTree, data: Data, start: AnyArray, bounds: Box | None, options: FitOptions
) -> tuple[LeastSquares, tuple[Hashable, ...]]:
    """The one builder of every fit. It also returns the labels of the noise groups."""
    family, labels = read_family(options, data)
    rounding, input_noise = model.rounding(x, start, bounds), None
    if options.sigma_x is not None:
        per_fit = "sigma_x" in data.per_fit
        input_noise = read_input_noise(
            options.sigma_x, model, x, start, data.y.shape, per_fit, rounding
        )
    problem = LeastSquares(
        model,
        x,
        data.y,
        family,
        start,
        bounds,
        omit=data.present is not None,
        detailed=True,
        prior=read_prior(options.priors, model.parameters),
        errors=_read_errors(options, data),
        input_noise=input_noise,
        rounding=rounding,
    )
    if data.dtype is not None and not data.per_fit and not data.is_joint:
        _check_count(problem, data.present)
    return problem, labels


def _read_errors(options: FitOptions, data: Data) -> Errors | None:
    if options.clusters is None:
        return read_errors(options.errors, None)
    per_fit = "clusters" in data.per_fit
    is_traced = isinstance(options.clusters, jax.core.Tracer)
    labels = options.clusters if is_traced else np.asarray(options.clusters)
    labels = like_y(labels, "clusters", data)
    if is_traced:
        return Clustered.of_labels(jnp.broadcast_to(labels, data.y.shape))
    if per_fit and labels.ndim <= data.y.ndim:
        labels = np.expand_dims(labels, tuple(range(1, data.y.ndim - labels.ndim + 2)))
    labels = np.broadcast_to(labels, labels.shape[:per_fit] + data.y.shape)
    used = None if per_fit else data.present
    numbers, _ = numbered(labels, used, "clusters")
    errors = read_errors(options.errors, numbers, True if used is None else used)
    return Clustered(numbers.reshape(len(numbers), -1), data.y.size) if per_fit else errors


def without_gaps(y: np.ndarray, gaps: AnyArray, lost: AnyArray, dtype: str) -> Data:
    """`y`, with NaN in place for its own `gaps` and for the elements whose inputs are `lost`."""
    if lost is not None:
        lost = lost.reshape(y.shape)
        gaps = lost if gaps is None else gaps | lost
    if gaps is None:
        return Data(y, None, dtype)
    y[gaps] = np.nan
    return Data(y, ~gaps, dtype)


def check_labels(x: PyTree, y: ArrayLike, options: FitOptions, name: str = "x") -> None:
    given = options.of_observations
    check_alignment(y, **given)
    if options.sigma_x is not None:
        given["sigma_x"] = options.sigma_x
    check_row_labels(**{name: x}, y=y, **given)


def check_output(model: Model, shape: tuple[int, ...], is_complex: bool) -> None:
    own = model.traits.shape
    if own != shape and own != () and squeezed(own) != squeezed(shape):
        raise ValueError(
            f"The model's output has shape {own}, but y has shape {shape}. They must match: check "
            "the lengths of x and y, and look for a column that is broadcast against a row."
        )
    if model.traits.is_complex and not is_complex:
        raise TypeError(
            "The model's output is complex, but y is real. Return its .real or its abs(), or pass "
            "complex y."
        )
    if math.prod(shape) * len(model.parameters.free) > MAX_JACOBIAN:
        raise ValueError(
            f"y has {math.prod(shape):,} elements and there are {len(model.parameters.free)} free "
            f"parameters; their product is limited to {MAX_JACOBIAN:,}. Thin or average the data."
        )


def _check_count(problem: LeastSquares, present: np.ndarray | None) -> None:
    used = problem.family.used(problem.y.shape, None if present is None else present.ravel())
    count = (problem.y.size if used is None else used.sum()) * problem.observed.parts
    free = len(problem.model.parameters.free)
    if count < problem.needed_count:
        raise ValueError(
            f"y has {count} usable observations, too few for {free} free parameters. Add data, or "
            "hold some parameters with fixed=."
        )
