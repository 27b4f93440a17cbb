"""From the arguments of `fit` to a least-squares problem."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxcal.core.arrays import as_array, as_tree, one_row, squeezed
from jaxcal.core.bounds import constrain
from jaxcal.core.labels import check_alignment, check_row_labels
from jaxcal.core.model import Model
from jaxcal.core.new_inputs import input_labels
from jaxcal.core.observations import missing_inputs, missing_values
from jaxcal.core.parameters import read_start
from jaxcal.fitting.noise import read_noise
from jaxcal.fitting.problem import LeastSquares
from jaxcal.runtime.binding import bind
from jaxcal.runtime.indices import check_indices

MAX_JACOBIAN = 10**9  # elements


class FitOptions(NamedTuple):
    sigma: Any = None
    weights: Any = None
    noise_groups: Any = None
    loss: str = "squares"
    bounds: Any = None
    fixed: Any = ()
    starts: int = 1
    nan_policy: str = "raise"
    max_steps: int | None = None
    seed: int = 0
    dtype: str = "float64"


def build_fit(
    function: Callable[..., Any],
    x: Any,
    y: Any,
    start: Any,
    options: FitOptions,
    each_draw: bool = False,
) -> tuple[LeastSquares, tuple[Any, ...], np.ndarray | None]:
    """The problem, the labels of its noise groups, and the elements whose inputs are missing."""
    check_labels(x, y, options)
    inputs, data = as_tree(x, "x"), as_array(y, "y", allow_complex=True)
    parameters, vector = read_start(start, function)
    parameters, box = constrain(parameters, vector, options.bounds, options.fixed)
    gaps = missing_values(data, y, "y", options.nan_policy)
    example = one_row(inputs, len(data), "Regression's x") if each_draw else inputs
    shape = data.shape[each_draw:]
    model = bind(function, parameters, example, vector, options.dtype, each_draw, shape)
    check_output(model, shape, data.dtype.kind == "c")
    inputs, lost = missing_inputs(inputs, x, model.traits.reads, data.shape, options.nan_policy)
    if lost is not None:
        gaps = lost if gaps is None else gaps | lost
    if gaps is not None:
        data[gaps] = np.nan
    present = None if gaps is None else ~gaps
    model = model.measured(inputs, vector, box).labelled(input_labels(x))
    noise, labels = read_noise(data, present, options.dtype, *options[:4])
    if model.traits.has_lookups:
        check_indices(model, inputs, vector, noise.kept(data))
    problem = LeastSquares(
        model, inputs, data, noise, vector, box, omit=gaps is not None, detailed=True
    )
    check_count(problem)
    return problem, labels, lost


def check_labels(x: Any, y: Any, options: FitOptions, name: str = "x") -> None:
    noise = {
        "sigma": options.sigma,
        "weights": options.weights,
        "noise_groups": options.noise_groups,
    }
    check_alignment(y, **noise)
    check_row_labels(**{name: x}, y=y, **noise)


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


def check_count(problem: LeastSquares) -> None:
    used = np.isfinite(problem.y) if problem.omit else None
    noise = problem.noise
    if noise.values is not None and not noise.form.matrix and not noise.form.known:
        used = np.broadcast_to(noise.values != 0, problem.y.shape) & (
            True if used is None else used
        )
    count = (problem.y.size if used is None else used.sum()) * (1 + (problem.y.dtype.kind == "c"))
    free = len(problem.model.parameters.free)
    if count < free:
        raise ValueError(
            f"y has {count} usable observations, too few for {free} free parameters. Add data, or "
            "hold some parameters with fixed=."
        )
