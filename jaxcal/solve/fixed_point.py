"""Rounds that go on until neither the estimate nor its nuisance moves, as in reweighting."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcal.core.status import Status
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import PyTree
from jaxcal.solve.gauss_newton import unstarted
from jaxcal.solve.local import NEAR, Accuracy, Outcome
from jaxcal.solve.problem import Objective, Round, Rounds
from jaxcal.solve.trust_region import predicted_gain

_LATER_ROUNDS_ENOUGH = 1e-2  # the next refresh moves the optimum anyway
_PATIENCE = 50  # rounds, after which near is enough: a noisy model never settles exactly
_STEADY = 1e-2  # a relative change in the nuisance
_MOST_DAMPING = 0.75


class _Refresh(NamedTuple):
    used: PyTree  # the nuisance of a round
    implied: PyTree  # the nuisance that its outcome implies


def begin(objective: Objective, first: Round) -> Rounds:
    """The state before `first`, whose nuisance has positive floats."""
    outcome = unstarted(first.start, objective.blank, objective.accuracy)
    first = first._replace(enough=jnp.zeros((), first.start.dtype), at_kink=outcome.polished)
    history = _Refresh(first.nuisance, first.nuisance)
    return Rounds(first, outcome, jnp.int32(0), jnp.bool_(False), history)


def advanced(rounds: Rounds, outcome: Outcome, implied: PyTree, accuracy: Accuracy) -> Rounds:
    """The state after a round that ended in `outcome`, which implies a new nuisance."""
    last, count = rounds.next, rounds.done
    refresh = _Refresh(last.nuisance, implied)
    # The errors depend on the nuisance even where the estimate does not.
    is_changing = jnp.any(jnp.abs(_relative_changes(refresh)) > _STEADY) & (count <= _PATIENCE)
    has_settled = _has_settled(rounds, outcome, accuracy) & ~is_changing
    finished = (outcome.status != Status.CONVERGED) | has_settled
    bad_weights = (outcome.status == Status.NOT_FINITE) & (count > 0)
    status = jnp.where(bad_weights, jnp.int32(Status.BAD_WEIGHTS), outcome.status)
    following = Round(
        start=outcome.theta,
        max_steps=last.max_steps - outcome.steps,
        nuisance=select(finished, last.nuisance, _damped(refresh, rounds.history, count)),
        enough=jnp.full_like(last.enough, _LATER_ROUNDS_ENOUGH),
        at_kink=outcome.polished,
    )
    outcome = outcome._replace(status=status, steps=rounds.outcome.steps + outcome.steps)
    return Rounds(following, outcome, count + 1, finished, refresh)


def _has_settled(rounds: Rounds, outcome: Outcome, accuracy: Accuracy) -> Array:
    local, move = outcome.local, outcome.theta - rounds.outcome.theta
    moved = -2 * predicted_gain(jnp.zeros_like(move), local.curvature, move)
    exactly = moved <= accuracy.tolerance**2 * local.decrement_at_one_se + local.noise_floor
    nearly = moved <= (NEAR / 10) ** 2 * local.decrement_at_one_se
    near_is_enough = rounds.done > _PATIENCE
    if outcome.polished is not None:
        near_is_enough |= outcome.polished  # a minimum at a kink is located less closely
    return (rounds.done > 1) & (exactly | (nearly & near_is_enough))


def _damped(new: _Refresh, old: _Refresh, count: Array) -> PyTree:
    """Where refreshes swing from side to side, the point between the last two that a secant gives.

    A robust scale can overshoot by more than it was off, and would then swing for ever.
    """
    now, before = _relative_changes(new), _relative_changes(old)
    share = jnp.sum(now * (now - before)) / jnp.sum((now - before) ** 2)
    share = jnp.where((count > 2) & (share > 0), jnp.minimum(share, _MOST_DAMPING), 0)

    def mixed(latest: Array, previous: Array) -> Array:
        if latest.dtype.kind != "f":
            return latest
        return jnp.where(share > 0, latest + share * (previous - latest), latest)

    return jax.tree.map(mixed, new.implied, old.implied)


def _relative_changes(refresh: _Refresh) -> Array:
    pairs = zip(jax.tree.leaves(refresh.implied), jax.tree.leaves(refresh.used), strict=True)
    changes = [(new / old - 1).ravel() for new, old in pairs if new.dtype.kind == "f"]
    return jnp.concatenate(changes) if changes else jnp.zeros(1)
