"""The compiled programs of a batch: solving a chunk, choosing its retries, and merging them.

Each is called as `program(shared, part)` on one device's part of a chunk.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh

from jaxcal.core.status import Status
from jaxcal.runtime import devices
from jaxcal.runtime.chunking import Shape
from jaxcal.solve.local import RETRY_WITH_FALLBACKS
from jaxcal.solve.problem import Effort, fast_path

Member = Callable[[Any, Any, Any, Effort], tuple[Array, Any]]

# Statuses that never leave the runner.
PADDING = -1
SLOW = 97  # it used up a first allowance of steps
CODES = (*map(int, Status), SLOW, RETRY_WITH_FALLBACKS)


class Solved(NamedTuple):
    status: Array
    results: Any
    tally: Array  # (1, len(CODES) + 1): the members with each status, and then the marked ones


@dataclasses.dataclass(frozen=True)
class OnEachDevice:
    program: Callable[[Any, Any], Any]
    mesh: Mesh | None

    def __call__(self, shared: Any, part: Any) -> Any:
        return devices.spread(self.program, self.mesh)(shared, part)


@dataclasses.dataclass(frozen=True)
class Solve:
    member: Member
    marked: Callable[[Any], Array] | None
    shape: Shape
    with_fallbacks: bool

    def __call__(self, shared: Any, part: Any) -> Solved:
        (problem, for_all), (allowed, max_steps) = shared
        items, (count,) = part
        size, group = self.shape
        if self.with_fallbacks:
            allowed = max_steps  # its further starts share the limit, which must not vary

        def one(item: Any) -> Any:
            own, limit = item
            effort = Effort(limit) if self.with_fallbacks else fast_path(problem, limit)
            return self.member(problem, for_all, own, effort)

        # Padding is marked by a negative limit on steps.
        real = jnp.arange(size, dtype=jnp.int32) < count
        items = items, jnp.where(real, allowed, -1)
        if group == 1:
            status, results = _map_first(one, items, count)
        else:
            groups = jax.tree.map(lambda a: a.reshape(-1, group, *a.shape[1:]), items)
            found = _map_first(jax.vmap(one), groups, (count + group - 1) // group)
            status, results = jax.tree.map(lambda a: a.reshape(size, *a.shape[2:]), found)
        status = jnp.where((status == Status.MAX_STEPS) & (allowed < max_steps), SLOW, status)
        return _tallied(jnp.where(real, status, PADDING).astype(jnp.int32), results, self.marked)


@dataclasses.dataclass(frozen=True)
class Choose:
    """The next `size` members with some status: their rows, and their part for `Solve`."""

    size: int

    def __call__(self, shared: Array, part: Any) -> tuple[Array, Any]:
        (code, skipped), (status, items) = shared, part
        wanted = status == code
        wanted &= jnp.cumsum(wanted) > skipped
        (rows,) = jnp.nonzero(wanted, size=self.size, fill_value=len(status))
        real = rows < len(status)
        sources = jnp.where(real, rows, jnp.argmax(wanted))
        chosen = jax.tree.map(lambda leaf: leaf[sources], items)
        return rows, (chosen, real.sum(keepdims=True, dtype=jnp.int32))


@dataclasses.dataclass(frozen=True)
class Merge:
    marked: Callable[[Any], Array] | None

    def __call__(self, _: None, part: tuple[Solved, Array, Solved]) -> Solved:
        old, rows, new = part
        status, results = jax.tree.map(
            lambda whole, piece: whole.at[rows].set(piece, mode="drop"), old[:2], new[:2]
        )
        return _tallied(status, results, self.marked)


def _tallied(status: Array, results: Any, marked: Callable[[Any], Array] | None) -> Solved:
    flags = status == jnp.array(CODES, jnp.int32)[:, None]
    marks = (status == Status.CONVERGED) & (jax.vmap(marked)(results) if marked else False)
    return Solved(status, results, jnp.vstack([flags, marks]).sum(axis=1, dtype=jnp.int32)[None])


def _map_first(function: Callable[[Any], Any], items: Any, count: Array) -> Any:
    """As `lax.map`, but the results after the first `count` may be left as zeros."""
    function, length = jax.jit(function), len(jax.tree.leaves(items)[0])

    def result(index: Any) -> Any:
        return function(jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, 0, False), items))

    def put(index: Array, results: Any) -> Any:
        return jax.tree.map(lambda whole, new: whole.at[index].set(new), results, result(index))

    if length == 1:
        return jax.tree.map(lambda a: a[None], result(0))
    shapes = jax.eval_shape(result, 0)
    blank = jax.tree.map(lambda a: jnp.zeros((length, *a.shape), a.dtype), shapes)
    return lax.fori_loop(0, count, put, blank)
