"""Studentised bootstrap intervals."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxcal.core.arrays import as_count, check_choice
from jaxcal.core.bounds import Box
from jaxcal.core.solution import Solution, standard_errors
from jaxcal.core.status import ConvergenceWarning, Status, warn
from jaxcal.inference.wald import Limits, check_level
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.batches import Batch, solve_many
from jaxcal.runtime.columns import Lazy, Span, as_items, read
from jaxcal.solve import driver
from jaxcal.solve.problem import Effort, Problem, Target

MAX_REPLICATIONS = 10**6
# In standard errors. Even the most replications leave a 95% limit uncertain by 0.003.
_REFIT_TOLERANCE = 1e-3


class Bootstrap(NamedTuple):
    """The options of a bootstrap, as `Estimate.interval` takes them."""

    replications: int
    seed: int
    progress: bool | None

    def if_chosen(self, method: str) -> Bootstrap | None:
        """None for a prediction whose `method` is Wald's."""
        check_choice(method, "method", ("wald", "bootstrap"))
        return self if method == "bootstrap" else None


def replicate(
    problem: Problem, solution: Solution, target: Target | None, max_steps: int, options: Bootstrap
) -> tuple[np.ndarray, np.ndarray]:
    """The values and errors of `target`, or else of the free parameters, in the refits."""
    count = as_count(options.replications, "replications", least=20, most=MAX_REPLICATIONS)
    shared = solution, np.uint32(as_count(options.seed, "seed", least=0, most=2**32 - 1))
    batch = Batch(_refit, problem, shared, Span.numbers, count, max_steps)
    status, refits, _, _ = solve_many(batch, options.progress, "bootstrap")
    if target is None:
        values, errors = Lazy(refits).theta, standard_errors(Lazy(refits))  # type: ignore[arg-type]
    else:
        solutions = as_items(refits)

        def items(span: Span) -> PyTree:
            return span.numbers(), span.of(solutions, problem.model.dtype)

        batch = Batch(_measure, problem, (shared, target), items, count, 0, one_solve=False)
        values, errors = read(solve_many(batch).results)
    good = status.read() == Status.CONVERGED
    if not good.all():
        warn(
            f"{count - good.sum()} of {count} bootstrap refits did not converge, and are left out. "
            "The interval may be too narrow.",
            ConvergenceWarning,
        )
    return values[good], errors[good]


def studentised_interval(
    value: np.ndarray, stderr: np.ndarray, values: np.ndarray, errors: np.ndarray, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """The bootstrap-t interval (Efron and Tibshirani, 1993).

    With `q` the quantiles of `(value* − value) / error*` over the replicates, it runs from
    `value − q(1 − α/2) · error` to `value − q(α/2) · error`.
    """
    tail = (1 - check_level(level)) / 2
    if (len(values) + 1) * tail < 1 - 1e-9:
        raise ValueError(
            f"A bootstrap interval at level {level} needs at least {np.ceil(1 / tail) - 1:.0f} "
            f"converged replications, but there are {len(values)}."
        )
    with np.errstate(all="ignore"):
        pivots = np.where(values == value, 0, (values - value) / errors)
        low, high = np.quantile(pivots, [1 - tail, tail], axis=0, method="weibull")
        lower, upper = value - low * stderr, value - high * stderr
    lower = np.where(np.isfinite(lower), lower, -np.inf)
    upper = np.where(np.isfinite(upper), upper, np.inf)
    return np.where(stderr == 0, value, lower), np.where(stderr == 0, value, upper)


def widen_at_bounds(
    limits: Limits, wald: Limits, values: np.ndarray, bounds: Box | None, level: float
) -> tuple[np.ndarray, np.ndarray]:
    """Fall back on Wald's limit where a bound hides the quantile that the bootstrap needs.

    Refits that pile up on the upper bound cannot show how far above the truth an estimate may
    fall, which is what sets the lower limit; and likewise the other way round.
    """
    if bounds is None:
        return limits
    tail = (1 - level) / 2
    on_low, on_high = (np.isclose(values, side, 1e-7, 0).mean(axis=0) > tail for side in bounds)
    low = np.where(on_high, np.minimum(limits[0], wald[0]), limits[0])
    high = np.where(on_low, np.maximum(limits[1], wald[1]), limits[1])
    return low, high


def _resampled(problem: Problem, shared: tuple[Solution, Array], index: Array) -> Problem:
    solution, seed = shared
    return problem.resample(solution, jax.random.fold_in(jax.random.key(seed), index))


def _refit(
    problem: Problem, shared: tuple[Solution, Array], index: Array, effort: Effort
) -> tuple[Array, Solution]:
    solution = driver.solve(_resampled(problem, shared, index), effort, _REFIT_TOLERANCE)
    return solution.status, solution


def _measure(problem: Problem, shared: PyTree, item: PyTree, _: Effort) -> tuple[Array, Any]:
    (shared, target), (index, refit) = shared, item
    return refit.status * 0, target.measure(_resampled(problem, shared, index), refit)
