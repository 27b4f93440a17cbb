"""Functions of the parameters, with errors by the delta method."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.black_box import BlackBox
from jaxcal.core.bounds import Box
from jaxcal.core.derived import as_model
from jaxcal.core.model import Model
from jaxcal.core.solution import Solution, degrees_of_freedom, standard_errors
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime.binding import bind
from jaxcal.runtime.indices import check_indices
from jaxcal.solve.problem import Problem


class Start(NamedTuple):
    """All that an `Output` needs of a problem: the fixed parameters' values, and the bounds."""

    start: AnyArray
    bounds: Box | None = None


class Output(NamedTuple):
    """A model's output at `x`. Complex output has its two parts on a new first axis."""

    model: Model
    x: PyTree

    def measure(self, problem: Problem | Start, solution: Solution) -> tuple[Array, Array]:
        return self.measure_with_dof(problem, solution)[:2]

    def measure_with_dof(
        self, problem: Problem | Start, solution: Solution
    ) -> tuple[Array, Array, Array, Array]:
        """The output, its errors, their degrees of freedom, and its gradient.

        There is one `dof` for all, or one for each. The gradient has the free parameters last.
        """
        vector = self.model.merged(problem.start, solution.theta)
        value, columns = self.model.linearised_safely(self.x, vector, problem.bounds)
        if jnp.iscomplexobj(value):
            value = jnp.stack([value.real, value.imag])
            columns = jnp.stack([columns.real, columns.imag], axis=1)
        gradients = columns.reshape(len(columns), -1).T
        errors, dof = standard_errors(solution, gradients), degrees_of_freedom(solution, gradients)
        if dof.ndim:
            dof = dof.reshape(value.shape)
        gradients = gradients.reshape(*value.shape, len(columns))
        return value, errors.reshape(value.shape), dof, gradients


def derived(g: Callable[..., Any], model: Model, vector: np.ndarray) -> Output:
    """`g(theta)`, or `g` of the parameters that it names, as a model that has no inputs."""
    if not callable(g):
        raise TypeError(f"derive needs a function of theta, not {type(g).__name__}.")
    function: Any = as_model(g, model.parameters)
    if isinstance(g, BlackBox):
        function = BlackBox(function, vectorized=False)
    parameters = dataclasses.replace(model.parameters, call="theta")
    bound = bind(function, parameters, None, vector, model.dtype)
    check_indices(bound, None, vector)
    return Output(bound, None)
