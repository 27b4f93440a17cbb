"""Minimising a risk from the host, in as few passes over all the draws as will do."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcal.core.status import Status
from jaxcal.numerics.namespace import AnyArray
from jaxcal.simulation.secant import SecantCurvature
from jaxcal.simulation.simulation import Totals
from jaxcal.simulation.slopes import Slopes
from jaxcal.solve import gauss_newton
from jaxcal.solve.local import Accuracy, Local, Outcome, Search

T = TypeVar("T")

_ROUGHLY = 0.05  # standard errors: a part of the draws is no closer to all of them
_MOST_CORRECTIONS = 4

TotalsAt = Callable[[AnyArray], Totals]


@dataclasses.dataclass(frozen=True)
class HostSearch:
    """Gauss–Newton steps on the risk whose `slopes` follow from totals, or from a pilot's outputs."""

    slopes: Callable[[Any], Slopes]
    accuracy: Accuracy
    dtype: str
    is_rough: bool = False  # whether the curvature must be learnt from the gradients

    def minimise(self, totals_at: Callable[[AnyArray], Any], search: Search) -> Outcome:
        """It keeps the totals at its end."""
        secant = SecantCurvature()

        def linearise(theta: AnyArray, frozen: AnyArray) -> tuple[Local, Totals]:
            totals = totals_at(theta.astype(float))
            slopes = self.slopes(totals)
            if self.is_rough:
                slopes = secant.corrected(theta, slopes)
            local = self._rounded(slopes).local(theta, frozen, self.accuracy.cutoff)
            return self._rounded(local), totals

        start, bounds = self._rounded((search.start, search.bounds))
        search = search._replace(start=start, bounds=bounds)
        outcome = gauss_newton.minimise(linearise, search, self.accuracy)
        return outcome._replace(theta=outcome.theta.astype(float))

    def minimise_by_part(
        self, of_part: TotalsAt, of_all: TotalsAt, search: Search, is_smooth: bool
    ) -> Outcome:
        """As `minimise`, with most steps on a part of the draws.

        From the part's own minimum, each pass over all the draws corrects the part's totals, and the
        corrected risk is minimised. If that `is_smooth`, the moves shrink about a hundredfold, and two
        of them tell whether a third is needed.
        """
        rough = dataclasses.replace(self, accuracy=self.accuracy._replace(tolerance=_ROUGHLY))
        outcome = rough.minimise(of_part, search)
        steps, last_move = 0, 0.0
        for passes in range(_MOST_CORRECTIONS + 1):
            if outcome.status != Status.CONVERGED or outcome.steps >= search.max_steps:
                break
            move = outcome.theta - search.start
            length = float(np.sqrt(move @ outcome.local.curvature.gram @ move))
            if passes > 1 and length**2 <= self.accuracy.tolerance * last_move:
                return outcome._replace(steps=outcome.steps + steps)
            steps, last_move = steps + int(outcome.steps), length
            search = Search(outcome.theta, search.bounds, search.max_steps - outcome.steps)
            if not is_smooth or passes == _MOST_CORRECTIONS:
                break
            outcome = self.minimise(_corrected(of_part, of_all, search.start), search)
        outcome = self.minimise(of_all, search)
        return outcome._replace(steps=outcome.steps + steps)

    def _rounded(self, tree: T) -> T:
        """In the simulator's precision, by which the solver judges what is only rounding."""
        if self.dtype == "float64":
            return tree
        return jax.tree.map(lambda a: a.astype(self.dtype) if a.dtype.kind == "f" else a, tree)


def _corrected(of_part: TotalsAt, of_all: TotalsAt, centre: AnyArray) -> TotalsAt:
    """The part's totals, plus the linear function that makes them those of all at `centre`."""
    part, whole = of_part(centre), of_all(centre)
    offset, slopes = whole.summaries - part.summaries, whole.tangents - part.tangents

    def totals_at(theta: AnyArray) -> Totals:
        own = of_part(theta)
        return whole._replace(
            summaries=own.summaries + offset + np.tensordot(theta - centre, slopes, 1),
            tangents=own.tangents + slopes,
            failed=own.failed + whole.failed,
        )

    return totals_at
