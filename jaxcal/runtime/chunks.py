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
from jax.sharding import PartitionSpec as P

from jaxcal.core.status import Status
from jaxcal.numerics.namespace import PyTree
from jaxcal.numerics.sizes import ceil_div
from jaxcal.runtime import devices
from jaxcal.runtime.chunking import Shape
from jaxcal.solve.local import RETRY_WITH_FALLBACKS
from jaxcal.solve.problem import Effort, fast_path

Member = Callable[[Any, PyTree, PyTree, Effort], tuple[Array, PyTree]]

# Statuses that never leave the runner.
PADDING = -1
SLOW = 97  # it reached a limit on steps that is below `max_steps`
CODES = (*map(int, Status), SLOW, RETRY_WITH_FALLBACKS)


class Solved(NamedTuple):
    status: Array
    results: PyTree
    tally: Array  # (1, len(CODES) + 1): the members with each status, and then the marked ones


@dataclasses.dataclass(frozen=True)
class OnEachDevice:
    """Runs `program` on each device's part, and joins the results."""

    program: Callable[[PyTree, PyTree], PyTree]
    mesh: Mesh | None

    def __call__(self, shared: PyTree, part: PyTree) -> PyTree:
        if self.mesh is None:
            return self.program(shared, part)
        specs: Any = {"in_specs": (P(), P(devices.AXIS)), "out_specs": P(devices.AXIS)}
        return jax.shard_map(self.program, mesh=self.mesh, check_vma=False, **specs)(shared, part)


@dataclasses.dataclass(frozen=True)
class Solve:
    member: Member
    marked: Callable[[PyTree], Array] | None
    shape: Shape
    with_fallbacks: bool

    def __call__(self, shared: PyTree, part: PyTree) -> Solved:
        (problem, for_all), (allowed, max_steps) = shared
        items, (count,) = part
        size, group = self.shape

        def one(item: PyTree) -> PyTree:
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
            found = _map_first(jax.vmap(one), groups, ceil_div(count, group))
            status, results = jax.tree.map(lambda a: a.reshape(size, *a.shape[2:]), found)
        status = jnp.where((status == Status.MAX_STEPS) & (allowed < max_steps), SLOW, status)
        return _tallied(jnp.where(real, status, PADDING).astype(jnp.int32), results, self.marked)


@dataclasses.dataclass(frozen=True)
class Choose:
    """The next `size` members with some status: their rows, and their part for `Solve`."""

    size: int

    def __call__(self, shared: Array, part: PyTree) -> tuple[Array, PyTree]:
        code, skipped = shared
        status, items = part
        wanted = status == code
        wanted &= jnp.cumsum(wanted) > skipped
        (rows,) = jnp.nonzero(wanted, size=self.size, fill_value=len(status))
        real = rows < len(status)
        sources = jnp.where(real, rows, jnp.argmax(wanted))
        chosen = jax.tree.map(lambda leaf: leaf[sources], items)
        return rows, (chosen, real.sum(keepdims=True, dtype=jnp.int32))


@dataclasses.dataclass(frozen=True)
class Merge:
    marked: Callable[[PyTree], Array] | None

    def __call__(self, _: None, part: tuple[Solved, Array, Solved]) -> Solved:
        old, rows, new = part
        status, results = jax.tree.map(
            lambda whole, piece: whole.at[rows].set(piece, mode="drop"), old[:2], new[:2]
        )
        return _tallied(status, results, self.marked)


def _tallied(status: Array, results: PyTree, marked: Callable[[PyTree], Array] | None) -> Solved:
    flags = status == jnp.array(CODES, jnp.int32)[:, None]
    marks = (status == Status.CONVERGED) & (jax.vmap(marked)(results) if marked else False)
    return Solved(status, results, jnp.vstack([flags, marks]).sum(axis=1, dtype=jnp.int32)[None])


def _map_first(function: Callable[[PyTree], PyTree], items: PyTree, count: Array | int) -> PyTree:
    """As `lax.map`, but the results after the first `count` may be left as zeros."""
    function = jax.jit(function)
    length = len(jax.tree.leaves(items)[0])

    def result(index: Array | int) -> PyTree:
        return function(jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, 0, False), items))

    def put(index: Array, results: PyTree) -> PyTree:
        return jax.tree.map(lambda whole, new: whole.at[index].set(new), results, result(index))

    if length == 1:
        return jax.tree.map(lambda a: a[None], result(0))
    shapes = jax.eval_shape(result, 0)
    blank = jax.tree.map(lambda a: jnp.zeros((length, *a.shape), a.dtype), shapes)
    return lax.fori_loop(0, count, put, blank)
