"""Solving many problems: the one routine behind batches, studies, profiles and bootstraps."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jaxcal.execution import devices
from jaxcal.execution.programs import run
from jaxcal.execution.progress import progress_bar
from jaxcal.execution.single import hasty
from jaxcal.numerics.gauss_newton import NEEDS_CARE
from jaxcal.problem.protocol import Problem
from jaxcal.status import Status

_FIRST_STEPS = 16
_GROUPS = 16  # groups of lanes in one call: enough to hide the cost of the call
_CHUNKS = 4  # chunks in one segment: enough to fill a call with their slow members
_GPU_WIDTH = 2048  # how many more lanes a GPU takes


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
    _overwrite(results, slice(begin, begin + len(part[0])), part)
    return results


def _overwrite(results: Any, rows: Any, part: Any) -> None:
    for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(part), strict=True):
        whole[rows] = piece


def segments(batch: Batch, first: int = 0) -> Iterator[tuple[int, Any]]:
    """The results from item `first` on, in order, a run of consecutive items at a time."""
    model, lanes = batch.problem.model, batch.problem.lanes
    threads = 1 if model.is_black_box else devices.threads()
    width = 1 if model.is_black_box else devices.count()
    if lanes > 1 and not devices.on_cpu():
        lanes *= _GPU_WIDTH
    lanes = min(lanes, -(-batch.count // width))
    groups = 1 if lanes == 1 or not devices.on_cpu() else _GROUPS
    groups = min(groups, -(-batch.count // (lanes * width * threads)))
    size = lanes * groups * width
    program = _Chunk(batch.member, lanes, width > 1, careful=False)
    common = devices.undivided((batch.problem, batch.shared))
    if width > 1 or batch.count > 4 * size:
        common = devices.place(common, model.dtype)

    def solve(program: _Chunk, indices: np.ndarray, max_steps: int) -> Any:
        parts = []
        for begin in range(0, len(indices), size):
            own = indices[begin : begin + size]
            # Padding repeats the last item, and is allowed no steps.
            padded = np.concatenate([own, np.full(size - len(own), own[-1])])
            part = (
                batch.items(padded),
                np.where(np.arange(size) < len(own), max_steps, 0).astype(np.int32),
            )
            if width > 1:
                part = devices.place(part, model.dtype, split=True)
            parts.append(run(program, model.dtype, common, part))
        return jax.tree.map(lambda *pieces: np.concatenate(pieces)[: len(indices)], *parts)

    def in_stages(program: _Chunk, indices: np.ndarray) -> Any:
        # Lanes wait for their slowest neighbour, so slow members are set aside and run together.
        staged = lanes > 1 and batch.one_solve
        allowed = min(_FIRST_STEPS, batch.max_steps) if staged else batch.max_steps
        results = solve(program, indices, allowed)
        while allowed < batch.max_steps and (slow := results[0] == Status.MAX_STEPS).any():
            allowed = batch.max_steps if slow.sum() <= lanes else min(4 * allowed, batch.max_steps)
            _overwrite(results, slow, solve(program, indices[slow], allowed))
        return results

    def segment(indices: np.ndarray) -> Any:
        careful = dataclasses.replace(program, careful=True)
        results = in_stages(program if batch.one_solve else careful, indices)
        if (troubled := results[0] == NEEDS_CARE).any():
            _overwrite(results, troubled, in_stages(careful, indices[troubled]))
        return results

    length = size * (_CHUNKS if lanes > 1 and batch.count >= _CHUNKS * size * threads else 1)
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
    lanes: int
    spread: bool
    careful: bool

    def __call__(self, common: Any, part: Any) -> Any:
        return (devices.spread(self._on_device) if self.spread else self._on_device)(common, part)

    def _on_device(self, common: Any, part: Any) -> Any:
        def one(item: Any) -> Any:
            problem, shared = common
            return self.member(problem if self.careful else hasty(problem), shared, *item)

        if self.lanes == 1:
            return jax.tree.map(lambda a: a[None], one(jax.tree.map(lambda a: a[0], part)))
        groups = jax.tree.map(lambda a: a.reshape(-1, self.lanes, *a.shape[1:]), part)
        results = lax.map(jax.vmap(one), groups)
        return jax.tree.map(lambda a: a.reshape(a.shape[0] * self.lanes, *a.shape[2:]), results)
