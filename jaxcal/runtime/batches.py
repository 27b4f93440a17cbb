"""Solving many problems: the one routine behind batches, studies, profiles and bootstraps."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcal.core.protocol import Problem
from jaxcal.core.status import Status
from jaxcal.numerics import kernels
from jaxcal.runtime import devices
from jaxcal.runtime.programs import run
from jaxcal.runtime.progress import progress_bar
from jaxcal.runtime.single import hasty
from jaxcal.solve.gauss_newton import NEEDS_CARE

_FIRST_STEPS = 16
_CALL = 16  # cachefuls of members in one call: enough to hide the cost of the call
_CHUNKS = 4  # calls in one segment, if members run in lanes: enough to fill one with slow members
_CPU_LANES = 32
_GPU_WIDTH = 2048  # how many cachefuls a GPU takes at once
_MANY = 2**14  # members, from which lanes repay their longer compilation even for short data
_SHORT = 32  # observations


@dataclasses.dataclass(frozen=True)
class Batch:
    """`member(problem, shared, item, max_steps)` for each of `count` items.

    `member` is pure JAX and returns a status and a pytree. `items(indices)` runs on the host, and
    gives those items stacked on the first axis.
    """

    member: Callable[[Any, Any, Any, Array], tuple[Array, Any]]
    problem: Problem
    shared: Any
    items: Callable[[np.ndarray], Any]
    count: int
    max_steps: int
    one_solve: bool = True  # whether a member's status is that of its only solve


def solve_many(
    batch: Batch, progress: bool | None = False, label: str = ""
) -> tuple[np.ndarray, Any]:
    """Every member's status and result, stacked on the first axis."""
    results = None
    with progress_bar(batch.count, 0, progress, label) as bar:
        for begin, part in segments(batch):
            results = store(results, part, begin, batch.count)
            bar.update(len(part[0]))
    assert results is not None
    return results


def store(results: Any, part: Any, begin: int, count: int) -> Any:
    """Write one segment's results into arrays for all, made on first use."""
    if results is None:
        results = jax.tree.map(lambda a: np.zeros((count, *a.shape[1:]), a.dtype), part)
    overwrite(results, slice(begin, begin + len(part[0])), part)
    return results


def overwrite(results: Any, rows: Any, part: Any) -> None:
    for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
        whole[rows] = piece


def _replaced(results: Any, rows: Any, part: Any) -> Any:
    results = jax.tree.map(np.array, results)
    overwrite(results, rows, part)
    return results


def _joined(pieces: tuple[np.ndarray, ...]) -> np.ndarray:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


class _Layout(NamedTuple):
    threads: int = 1
    width: int = 1  # devices
    size: int = 1  # members in one call
    group: int = 1  # members that a device works on together
    in_lanes: bool = False  # whether those run side by side, under `vmap`, or in turn


def _layout(problem: Problem, count: int) -> _Layout:
    if problem.model.is_black_box:
        return _Layout()
    threads, width, cached = devices.threads(), devices.count(), problem.in_cache
    if cached == 1:
        return _Layout(threads, width, width)
    if not devices.on_cpu():
        lanes = min(cached * _GPU_WIDTH, -(-count // width))
        return _Layout(threads, width, lanes * width, lanes, in_lanes=True)
    # One fit fills the vector units, unless its model steps through a loop or its data are short.
    idle = problem.model.traits.loops or (problem.y.size < _SHORT and count >= _MANY)
    in_lanes = idle or not kernels.available()
    # A size that is rounded up serves many counts with one program.
    share = 1 << (-(-count // (width * threads)) - 1).bit_length()
    group = min(cached // 2, _CPU_LANES, share) if in_lanes else cached // 2
    size = min(cached * _CALL, max(share, group))
    return _Layout(threads, width, size * width, group, in_lanes and group > 1)


def segments(batch: Batch, first: int = 0) -> Iterator[tuple[int, Any]]:
    """The results from item `first` on, in order, a run of consecutive items at a time."""
    model = batch.problem.model
    threads, width, size, group, in_lanes = _layout(batch.problem, batch.count)
    program = _Chunk(batch.member, group, in_lanes, width > 1, careful=False)
    common = batch.problem.undivided(), batch.shared
    if width > 1 or batch.count > 4 * size:
        common = devices.place(common, model.dtype)

    def solve(program: _Chunk, indices: np.ndarray, max_steps: int) -> Any:
        parts = []
        for begin in range(0, len(indices), size):
            own = indices[begin : begin + size]
            # Padding repeats the last item, and is marked by a negative limit on steps.
            padded = np.concatenate([own, np.full(size - len(own), own[-1])])
            part = (
                batch.items(padded),
                np.where(np.arange(size) < len(own), max_steps, -1).astype(np.int32),
            )
            if width > 1:
                part = devices.place(part, model.dtype, split=True)
            parts.append(run(program, model.dtype, common, part, small=batch.problem.is_small))
        return jax.tree.map(lambda *pieces: _joined(pieces)[: len(indices)], *parts)

    def in_stages(program: _Chunk, indices: np.ndarray) -> Any:
        # Lanes wait for their slowest neighbour, so slow members are set aside and run together.
        staged = in_lanes and batch.one_solve
        allowed = min(_FIRST_STEPS, batch.max_steps) if staged else batch.max_steps
        results = solve(program, indices, allowed)
        while allowed < batch.max_steps and (slow := results[0] == Status.MAX_STEPS).any():
            allowed = batch.max_steps if slow.sum() <= group else min(4 * allowed, batch.max_steps)
            results = _replaced(results, slow, solve(program, indices[slow], allowed))
        return results

    def segment(indices: np.ndarray) -> Any:
        careful = dataclasses.replace(program, careful=True)
        results = in_stages(program if batch.one_solve else careful, indices)
        if (troubled := results[0] == NEEDS_CARE).any():
            results = _replaced(results, troubled, in_stages(careful, indices[troubled]))
        return results

    length = size * (_CHUNKS if in_lanes and batch.count >= _CHUNKS * size * threads else 1)
    runs = (
        (b, np.arange(b, min(b + length, batch.count))) for b in range(first, batch.count, length)
    )
    if threads == 1 or batch.count - first <= length:
        for begin, indices in runs:
            with model.in_use():
                part = segment(indices)
            yield begin, part
        return
    pending: collections.deque[tuple[int, Future[Any]]] = collections.deque()
    pool = ThreadPoolExecutor(threads)
    try:
        for begin, indices in runs:
            pending.append((begin, pool.submit(segment, indices)))
            if len(pending) > 2 * threads:
                begin, future = pending.popleft()
                yield begin, future.result()
        for begin, future in pending:
            yield begin, future.result()
    finally:
        pool.shutdown(cancel_futures=True)


@dataclasses.dataclass(frozen=True)
class _Chunk:
    member: Callable[..., Any]
    group: int
    in_lanes: bool
    spread: bool
    careful: bool

    def __call__(self, common: Any, part: Any) -> Any:
        return (devices.spread(self._on_device) if self.spread else self._on_device)(common, part)

    def _on_device(self, common: Any, part: Any) -> Any:
        problem, shared = common

        def one(item: Any) -> Any:
            return self.member(problem if self.careful else hasty(problem), shared, *item)

        def group(items: Any) -> Any:
            return _map_first(one, items, jnp.sum(items[1] >= 0))

        # A group fits the cache, and the loop over it is one kernel.
        groups = jax.tree.map(lambda a: a.reshape(-1, self.group, *a.shape[1:]), part)
        results = _map_first(
            jax.vmap(one) if self.in_lanes else group, groups, jnp.sum(groups[1][:, 0] >= 0)
        )
        return jax.tree.map(lambda a: a.reshape(len(part[1]), *a.shape[2:]), results)


def _map_first(function: Callable[[Any], Any], items: Any, count: Array) -> Any:
    """As `lax.map`, but the results after the first `count` may be left as zeros."""
    function, length = jax.jit(function), len(jax.tree.leaves(items)[0])

    def result(index: Any) -> Any:
        return function(jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, 0, False), items))

    def put(index: Array, results: Any) -> Any:
        update = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(update, results, result(index))

    if length == 1:
        return jax.tree.map(lambda a: a[None], result(0))
    shapes = jax.eval_shape(result, 0)
    blank = jax.tree.map(lambda a: jnp.zeros((length, *a.shape), a.dtype), shapes)
    return lax.fori_loop(0, count, put, blank)
