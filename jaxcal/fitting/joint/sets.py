"""The data sets of a joint fit, and the search within one of them."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.bounds import Box
from jaxcal.core.model import Model
from jaxcal.core.status import Status
from jaxcal.fitting import amplitudes
from jaxcal.fitting.data import FitData
from jaxcal.fitting.joint import blocks
from jaxcal.fitting.objective import FitObjective
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.terms import Curve, Terms, Weighting
from jaxcal.numerics.curvature import sum_rows
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.numerics.trees import Struct, static
from jaxcal.solve.local import on_bound
from jaxcal.solve.problem import Effort, Round

_OWN_STEPS = 500
_OWN_TOLERANCE = 1e-5  # standard errors. The shared parameters' gradient is off by about its square


class DataSets(Struct):
    """Its parameters are the shared ones. With a `focus`, they are all of that data set's."""

    template: LeastSquares
    own: dict[str, PyTree]  # as for `with_arrays`, with the data sets on the first axis
    shared: tuple[bool, ...] = static()  # of those that are free
    start: AnyArray
    bounds: Box | None
    focus: AnyArray = None

    @property
    def model(self) -> Model:
        if self.focus is not None:
            return self.template.model
        return part_of(self.template, np.array(self.shared)).model

    @property
    def searched(self) -> np.ndarray:
        """Which of the template's free parameters are this problem's."""
        return np.array(self.shared) | (self.focus is not None)

    @property
    def y(self) -> AnyArray:
        return self.own["y"]


class End(NamedTuple):
    """Where a data set's own search has ended."""

    theta: Array  # all its free parameters
    status: Array
    curve: Curve


class Eliminated(NamedTuple):
    """A data set's part of the joint objective, at its best own parameters."""

    terms: Terms  # with a column for each searched parameter, of which its own are zero
    dof: Array
    sizes: Array  # the squared norms of those columns before the projection


def fault_of(data: FitData, shared: np.ndarray) -> Array:
    """What keeps a data set out of the fit, as a status."""
    row, white = FitObjective(data, Effort(0)), data.whitener(None)
    weighting = row.family.first_weighting(row.observed, lambda: row.observed.y)
    fitted = data.fitted(row.start)
    terms = row.family.terms(row.observed, weighting)(Curve(fitted, fitted[None]))
    is_finite = jnp.isfinite(terms.residuals).all()
    if terms.losses is not None:
        is_finite &= jnp.isfinite(terms.losses).all()
    status = jnp.where(is_finite, jnp.int32(Status.CONVERGED), jnp.int32(Status.NOT_FINITE))
    unknown = ~shared if data.prior is None else ~shared & (data.prior.weight == 0)
    return row.status(status, white.log_det(fitted.size), jnp.maximum(unknown.sum(), 1))


def solve_own(
    row: FitObjective, theta: Array, weighting: Weighting | None, shared: np.ndarray, moves: Array
) -> End:
    """Minimise in the data set's own parameters from `theta`, if it `moves`."""
    data, status = row.data, jnp.int32(Status.CONVERGED)
    if not shared.all():
        alone = part_of(dataclasses.replace(data, start=data.vector(theta)), ~shared)
        search = FitObjective(alone, Effort(_OWN_STEPS, row.accuracy.with_fallbacks))
        search.relax(_OWN_TOLERANCE)
        first = search.start
        if row.accuracy.with_fallbacks:
            first = jnp.where(moves, amplitudes.scaled_up(alone, first), first)
        end = search.minimise(Round(first, jnp.where(moves, _OWN_STEPS, 0), weighting))
        theta = jnp.where(shared, theta, placed(end.theta, ~shared))
        status = jnp.where(moves, end.status, status)
    return End(theta, status, data.curve(theta, data.nearest(theta)))


def eliminated(
    row: FitObjective, end: End, weighting: Weighting | None, problem: DataSets, kept: Array
) -> Eliminated:
    """With all but the `kept` parameters projected out."""
    own, searched = ~np.array(problem.shared), problem.searched
    terms = row.completed(row.family.terms(row.observed, weighting)(end.curve), end.theta)
    # A parameter that a bound holds cannot answer a change in the shared ones.
    held = kept | on_bound(end.theta, row.bounds)
    columns = jnp.where(kept[:, None], terms.columns, 0)[searched]
    remainder = blocks.projected(columns, terms.columns[own], held[own], row.accuracy)
    return Eliminated(
        terms=terms._replace(columns=remainder),
        dof=row.observed.used_count - jnp.sum(~held),
        sizes=sum_rows(columns**2),
    )


def part_of(data: FitData, chosen: np.ndarray) -> FitData:
    """The problem in the `chosen` free parameters, with the others fixed."""
    parameters = data.model.parameters
    free = tuple(np.array(parameters.free)[chosen].tolist())
    model = dataclasses.replace(data.model, parameters=dataclasses.replace(parameters, free=free))
    bounds, prior = jax.tree.map(lambda values: values[chosen], (data.bounds, data.prior))
    return dataclasses.replace(data, model=model, bounds=bounds, prior=prior)


def placed(values: Array, chosen: np.ndarray) -> Array:
    """A vector with `values` in its `chosen` places."""
    return values[np.maximum(np.cumsum(chosen) - 1, 0)]
