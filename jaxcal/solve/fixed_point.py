"""Alternating a minimisation with a refresh of the weights or scales that it depends on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcal.core.status import Status
from jaxcal.solve.gauss_newton import minimise, unstarted
from jaxcal.solve.local import NEAR, RUNNING, Accuracy, Linearise, Outcome, Search
from jaxcal.solve.trust_region import predicted_gain

State = TypeVar("State")


class _Round(NamedTuple):
    outcome: Outcome
    used: Any  # the state that `outcome` was found with
    refreshed: Any  # the state that `outcome` implies
    following: Any  # the state for the next round
    number: Array


def minimise_refreshing(
    linearise: Callable[[State], Linearise],
    refresh: Callable[[Any, State], State],
    state: State,
    search: Search,
    accuracy: Accuracy,
    blank: Any,
) -> tuple[Outcome, State]:
    """Alternate `minimise` with `refresh`, until neither moves. The state's floats are positive."""

    def advance(old: _Round) -> _Round:
        last, state, rounds = old.outcome, old.following, old.number
        rest = Search(last.theta, search.bounds, search.max_steps - last.steps)
        # The next refresh moves the optimum anyway, so later rounds need not go all the way.
        enough = jnp.where(rounds == 0, 0.0, 1e-2)
        new = minimise(linearise(state), rest, accuracy, blank, enough, at_kink=last.polished)
        curvature, move = new.local.curvature, new.theta - last.theta
        moved = -2 * predicted_gain(jnp.zeros_like(move), curvature, move)
        # A noisy model never settles exactly: once near, it is enough that progress has ended.
        near = moved <= (NEAR / 10) ** 2 * new.local.unit
        # Nor does a minimum at a kink, which is located less closely than a smooth one.
        rough = False if new.polished is None else new.polished
        settled = (rounds > 1) & (
            (moved <= accuracy.tolerance**2 * new.local.unit + new.local.rounding)
            | (near & (rough | (rounds > 50)))
        )
        status = jnp.where((new.status == Status.CONVERGED) & ~settled, RUNNING, new.status)
        status = jnp.where(
            (status == Status.NOT_FINITE) & (rounds > 0), jnp.int32(Status.BAD_WEIGHTS), status
        )
        new = new._replace(status=status, steps=last.steps + new.steps)
        refreshed = refresh(new.kept, state)
        return _Round(new, state, refreshed, _damped(old, refreshed), rounds + 1)

    first = _Round(unstarted(search.start, blank, accuracy), state, state, state, jnp.int32(0))
    last = lax.while_loop(lambda round_: round_.outcome.status == RUNNING, advance, first)
    return last.outcome, last.used


def _damped(old: _Round, refreshed: Any) -> Any:
    """Where refreshes swing from side to side, the point between the last two that a secant gives.

    A robust scale can overshoot by more than it was off, and would then swing for ever.
    """

    def changes(new: Any, used: Any) -> Array:
        pairs = zip(jax.tree.leaves(new), jax.tree.leaves(used), strict=True)
        floats = [(a / b - 1).ravel() for a, b in pairs if a.dtype.kind == "f"]
        return jnp.concatenate(floats) if floats else jnp.zeros(1)

    now, before = changes(refreshed, old.following), changes(old.refreshed, old.used)
    share = jnp.sum(now * (now - before)) / jnp.sum((now - before) ** 2)
    share = jnp.where((old.number > 2) & (share > 0), jnp.minimum(share, 0.75), 0)

    def mixed(new: Array, last: Array) -> Array:
        return (
            jnp.where(share > 0, new + share * (last - new), new) if new.dtype.kind == "f" else new
        )

    return jax.tree.map(mixed, refreshed, old.refreshed)
