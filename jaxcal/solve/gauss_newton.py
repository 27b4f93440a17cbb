"""The damped Gauss–Newton loop that solves every problem.

It takes a few steps at a time. Between those it looks for a search that has stalled, or that runs
to infinity, which most never do. From a start in NumPy, the host runs the loop.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from jax import Array

from jaxcal.core.status import Status
from jaxcal.numerics.lanes import any_lane, in_each_lane, replace_if, select, select_computed
from jaxcal.numerics.namespace import PyTree, namespace, while_loop
from jaxcal.solve.local import (
    NEAR,
    RETRY_WITH_FALLBACKS,
    RUNNING,
    Accuracy,
    Linearise,
    Outcome,
    Search,
)
from jaxcal.solve.quasi_newton import Polished, at_merged_terms, polish
from jaxcal.solve.stagnation import Progress
from jaxcal.solve.step import Iterate, step

_WINDOW = 6  # trials
_FIRST_FAST_WINDOW = 12  # within which most fits end
# A column has vanished if it has shrunk by this factor, and its parameter's whole value moves the
# fit by less than this many standard errors.
_SHRUNK, _NO_EFFECT = 1e-6, 1e-5


class _Loop(NamedTuple):
    iterate: Iterate
    window: Array
    progress: Progress
    stalled_at: Array  # the value at the last stall
    # Unless `RUNNING`, the next window only evaluates its start, and ends with this status.
    verdict: Array
    polished: Array  # whether that verdict is from quasi-Newton steps


def minimise(
    linearise: Linearise,
    search: Search,
    accuracy: Accuracy,
    blank: PyTree = None,
    enough: Array | float = 0.0,
    at_kink: Array | None = None,
) -> Outcome:
    """Minimise from `search.start`, or only until the decrement falls by the factor `enough`.

    `blank` has the structure of what `linearise` keeps. Carrying that out of the loop spares a
    second copy of the model in the program. `at_kink` spares Gauss–Newton steps that would stall.
    """
    xp = namespace(search.start)
    polishes = accuracy.with_fallbacks and accuracy.polish
    per_lane = functools.partial(in_each_lane, like=search.max_steps)
    iterate = per_lane(Iterate.unstarted(search.start, None, accuracy))._replace(kept=blank)

    def one_step(iterate: Iterate) -> Iterate:
        return step(iterate, linearise, search, accuracy, enough)

    if not accuracy.with_fallbacks and not accuracy.watchful:
        return Outcome(*while_loop(_is_unfinished, one_step, iterate)[:5])

    def take_steps(iterate: Iterate, verdict: Array, window: Array) -> Iterate:
        def advance(carry: tuple[Iterate, Array]) -> tuple[Iterate, Array]:
            new = one_step(carry[0])
            if polishes:
                new = new.ended((verdict != RUNNING) & (new.status != Status.NOT_FINITE), verdict)
            return new, carry[1] + 1

        first = iterate._replace(predicted=per_lane(xp.zeros_like(iterate.predicted))), xp.int32(0)
        return while_loop(lambda c: (c[1] < window) & _is_unfinished(c[0]), advance, first)[0]

    def advance(old: _Loop) -> _Loop:
        iterate = take_steps(old.iterate, old.verdict, old.window)
        theta, local, running = iterate.theta, iterate.local, iterate.status == RUNNING

        def watched() -> Progress:
            return old.progress.advanced(theta, local, iterate.predicted, search)

        progress = replace_if(running, watched, old.progress)
        diverges = progress.diverges
        iterate = iterate.ended(running & diverges, Status.DIVERGED)
        iterate = iterate.ended(running & progress.settles, Status.CONVERGED)

        vanished = _vanished_columns(iterate, search.start) & ~iterate.frozen
        crawling = running & ~diverges & progress.crawling & (vanished.any() | ~progress.moving)
        new = old._replace(iterate=iterate, progress=progress, window=xp.int32(_WINDOW))
        if not accuracy.with_fallbacks:
            return new._replace(iterate=iterate.ended(crawling, RETRY_WITH_FALLBACKS))
        was_searching = (old.iterate.status == RUNNING) & ~old.polished
        stalled = crawling | (was_searching & (iterate.status == Status.STALLED))
        new, restart_failed = _restarted(new, stalled, vanished)
        return polished(new, restart_failed) if polishes else new

    def polished(loop: _Loop, wanted: Array) -> _Loop:
        iterate = loop.iterate
        rest = Search(iterate.theta, search.bounds, search.max_steps - iterate.steps)
        arguments = linearise, rest, accuracy, iterate.local, iterate.frozen, wanted, enough
        unpolished = Polished(iterate.theta, loop.verdict, xp.int32(0))
        end = select_computed(wanted, lambda: polish(*arguments), unpolished)
        return loop._replace(
            iterate=iterate.restarted(wanted, end.theta)._replace(steps=iterate.steps + end.steps),
            verdict=end.status,
            polished=xp.where(wanted, end.status != RUNNING, loop.polished),
        )

    skip = xp.bool_(False) if at_kink is None else at_kink
    first = _Loop(
        iterate=iterate,
        window=xp.int32(_WINDOW if accuracy.with_fallbacks else _FIRST_FAST_WINDOW),
        progress=per_lane(Progress.unstarted(search.start)),
        stalled_at=xp.where(skip, -xp.inf, xp.inf).astype(search.start.dtype),
        verdict=xp.where(skip, xp.int32(Status.STALLED), RUNNING),
        polished=xp.bool_(False),
    )
    last = while_loop(lambda loop: _is_unfinished(loop.iterate), advance, first)
    outcome = Outcome(*last.iterate[:5])
    if not polishes:
        return outcome
    local, arrived = outcome.local, last.polished & (outcome.status == Status.CONVERGED)
    merged = at_merged_terms(outcome.theta, local, search.bounds)
    local = local._replace(curvature=select(arrived, merged, local.curvature))
    return outcome._replace(local=local, polished=last.polished)


def unstarted(start: Array, blank: PyTree, accuracy: Accuracy) -> Outcome:
    """An outcome of the right structure, for a loop to begin with."""
    outcome = Outcome(*Iterate.unstarted(start, blank, accuracy)[:5])
    if accuracy.with_fallbacks and accuracy.polish:
        return outcome._replace(polished=namespace(start).bool_(False))
    return outcome


def _is_unfinished(iterate: Iterate) -> Array:
    return any_lane((iterate.status == RUNNING) | iterate.stale)


def _vanished_columns(iterate: Iterate, start: Array) -> Array:
    """The parameters that have lost all effect."""
    xp = namespace(start)
    scale, size = iterate.local.curvature.scale, xp.maximum(xp.abs(iterate.theta), xp.abs(start))
    shrunk = scale < _SHRUNK * iterate.region.column_norms
    return shrunk & (scale * size < _NO_EFFECT * xp.sqrt(iterate.local.decrement_at_one_se))


def _restarted(loop: _Loop, stalled: Array, vanished: Array) -> tuple[_Loop, Array]:
    """The loop after any stall, and whether that has ended it.

    A stall may be the fault of the region's metric, or of a parameter that has lost its effect. So
    restart without either, for as long as restarts gain something.
    """
    xp = namespace(stalled)
    iterate, local = loop.iterate, loop.iterate.local
    gained = local.value < loop.stalled_at - NEAR**2 * local.decrement_at_one_se
    again = stalled & (gained | vanished.any())
    iterate = iterate.ended(stalled, Status.STALLED).restarted(again, iterate.theta)
    loop = loop._replace(
        iterate=iterate._replace(frozen=iterate.frozen | (again & vanished)),
        progress=select(stalled, Progress.unstarted(iterate.theta), loop.progress),
        stalled_at=xp.where(stalled, local.value, loop.stalled_at),
        verdict=xp.where(again, RUNNING, loop.verdict),
    )
    return loop, stalled & ~again
