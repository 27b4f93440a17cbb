"""Functions of the parameters, with errors by the delta method."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.black_box import BlackBox
from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.core.parameters import VECTOR_NAMES, Parameters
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


def as_model(g: Callable[..., Any], parameters: Parameters) -> Callable[[None, Any], Any]:
    """`g` with the signature `(x, theta)`."""
    try:
        arguments = list(inspect.signature(g).parameters.values())
    except ValueError:  # a built-in function
        arguments = []
    named = [p for p in arguments if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    parts = _parts(parameters)
    places = {p.name: parts[p.name] for p in named if p.name in parts}
    if len(required) <= 1:
        if not named or named[0].name not in parts or set(required) - set(places):
            return functools.partial(_whole, g)
        if named[0].name in VECTOR_NAMES and parameters.tree.kind not in ("dict", "object"):
            return functools.partial(_whole, g)
        return functools.partial(_by_name_or_whole, g, places)
    if set(required) <= set(parts):
        return functools.partial(_by_name, g, places)
    in_order = dict(zip(required, parts.values(), strict=False))
    if len(required) == len(parts) and places.items() <= in_order.items():
        return functools.partial(_by_name, g, in_order)
    raise ValueError(
        f"derive's function takes {', '.join(required)}, but the parameters are "
        f"{', '.join(parts) or parameters.names[0]}. Use their names, or one argument for all."
    )


def _parts(parameters: Parameters) -> dict[str, Hashable]:
    """The name of each top-level part of `theta`, with its key or position."""
    tree = parameters.tree
    if tree.kind in ("dict", "object"):
        return {str(key): key for key in tree.keys}
    if tree.kind == "array" and not tree.shape:
        return {}
    if tree.kind == "array" and len(tree.shape) == 1:
        return {name: i for i, name in enumerate(parameters.names)}
    # Each argument of the model gives its name to all that is under it.
    heads = dict.fromkeys(name.partition("[")[0].partition(".")[0] for name in parameters.names)
    count = len(tree.children) or tree.shape[0]
    names = heads if len(heads) == count else [f"theta[{i}]" for i in range(count)]
    return {name: i for i, name in enumerate(names)}


def _whole(g: Callable[..., Any], x: None, theta: PyTree) -> Any:
    return g(theta)


def _by_name(g: Callable[..., Any], places: dict[str, Any], x: None, theta: PyTree) -> Any:
    def part(place: Any) -> Any:
        is_field = isinstance(place, str) and not isinstance(theta, dict)
        return getattr(theta, place) if is_field else theta[place]

    return g(**{name: part(place) for name, place in places.items()})


def _by_name_or_whole(g: Callable[..., Any], places: dict[str, Any], x: None, theta: PyTree) -> Any:
    """`lambda k: 1 / k` wants one parameter, but `lambda b: b["a"] / b["b"]` wants all."""
    try:
        return _by_name(g, places, x, theta)
    except (TypeError, IndexError, AttributeError):
        return g(theta)
