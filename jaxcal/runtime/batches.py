"""Solving many problems: the one routine behind batches, studies, profiles and bootstraps.

A chunk's data go to the device once. The host then reads only the count of each status, from which it
knows whether to launch retries. The results stay on the device until they are read.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array

from jaxcal.core import callers
from jaxcal.core.status import Status
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime import chunks, devices
from jaxcal.runtime.chunking import Chunking, Shape, chunking_for
from jaxcal.runtime.chunks import CODES, SLOW, Member, Solved
from jaxcal.runtime.columns import Column, Span
from jaxcal.runtime.devices import Site
from jaxcal.runtime.programs import Call
from jaxcal.runtime.progress import progress_bar
from jaxcal.solve.local import RETRY_WITH_FALLBACKS
from jaxcal.solve.problem import Problem

T = TypeVar("T")
Item = TypeVar("Item")

_FIRST_STEPS = 16  # for a member's first try, so that slow members do not hold up their lanes


@dataclasses.dataclass(frozen=True)
class Batch:
    """`member(problem, shared, item, effort)` for each of `count` items.

    `member` is pure JAX and returns a status and a pytree. `items(span)` runs on the host, and
    gives those items stacked on the first axis, in NumPy or on a device.
    """

    member: Member
    problem: Problem
    shared: PyTree
    items: Callable[[Span], PyTree]
    count: int
    max_steps: int
    one_solve: bool = True  # whether a member's status is that of its only solve
    marked: Callable[[PyTree], Array] | None = None  # whether to count a converged member's result

    @functools.cached_property
    def site(self) -> Site:
        site = devices.site_for(self.count * self.problem.work)
        return site._replace(mesh=None) if self.problem.model.is_black_box else site

    def chunking(self) -> Chunking:
        takes_several_searches = self.problem.workload.takes_rounds or not self.one_solve
        in_step = not (self.max_steps and takes_several_searches)
        return chunking_for(self.problem, self.count, self.site, in_step)


class Segment(NamedTuple):
    """The results of consecutive members. Their arrays may end in padding."""

    length: int
    status: AnyArray
    results: PyTree
    tally: np.ndarray

    def on_host(self) -> Segment:
        arrays = self.status, self.results
        status, results = jax.tree.map(lambda leaf: np.asarray(leaf)[: self.length], arrays)
        return self._replace(status=status, results=results)


class Outcomes(NamedTuple):
    status: Column
    results: PyTree  # a member's pytree, with a `Column` for each array
    counts: np.ndarray  # of the members with each `Status`
    marked: int


def solve_many(batch: Batch, progress: bool | None = False, label: str = "") -> Outcomes:
    """Every member's status and result."""
    columns: PyTree = None
    tally = np.zeros(len(CODES) + 1, int)
    room = batch.site.memory() * batch.site.width
    with (
        progress_bar(batch.count, progress, label) as bar,
        contextlib.closing(segments(batch, 0, batch.count)) as parts,
    ):
        for part in parts:
            room -= sum(leaf.nbytes for leaf in jax.tree.leaves(part.results))
            if room < 0:
                part = part.on_host()
            arrays = part.status, part.results
            columns = columns or jax.tree.map(lambda _: Column(), arrays)
            for column, chunk in zip(*map(jax.tree.leaves, (columns, arrays)), strict=True):
                column.append(chunk, part.length)
            tally += part.tally
            bar.update(part.length)
    return Outcomes(columns[0], columns[1], tally[: len(Status)], int(tally[-1]))


def solve_to_host(batch: Batch) -> tuple[np.ndarray, PyTree]:
    """The statuses and results of a batch that is read at once, as the device gave them."""
    parts = [part.on_host()[1:3] for part in segments(batch, 0, batch.count)]
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *parts)


def segments(batch: Batch, first: int, end: int) -> Generator[Segment]:
    """The results of members `first` to `end`, in order. Close it, to stop its threads."""
    chunking = batch.chunking()
    while first < end:
        try:
            with contextlib.closing(_Runner(batch, chunking).segments(first, end)) as parts:
                for part in parts:
                    first += part.length
                    yield part
        except MemoryError as error:
            smaller = chunking.smaller()
            # Where one process alone has run out, the others would not know to start again.
            if smaller is None or (jax.process_count() > 1 and not isinstance(error, _OverBudget)):
                raise
            chunking = smaller


def first_call(batch: Batch) -> Call:
    """The call with which the batch will begin, so that it can be compiled ahead."""
    runner = _Runner(batch, batch.chunking())
    part = runner.load(Span(0, 1, runner.size))[1]
    return runner.first_call(part)


class _OverBudget(MemoryError):
    """A compiled program needs more memory than a chunk may take."""


class _Runner:
    def __init__(self, batch: Batch, chunking: Chunking) -> None:
        self.batch = batch
        self.chunking = chunking
        self.site = batch.site
        self.dtype = batch.problem.model.dtype
        self.size = chunking.first.size * self.site.width
        self.memory = self.site.memory()
        self.common = batch.problem, batch.shared
        # A CPU reads the host's arrays where they are.
        self.sends = self.site.layout.side_by_side or self.site.mesh is not None
        if self.sends or batch.count > 4 * self.size or self._elsewhere(self.common):
            self.common = self.site.place(self.common, self.dtype)

    def segments(self, first: int, end: int) -> Generator[Segment]:
        begins = range(first, end, self.size)
        spans = (Span(begin, min(begin + self.size, end), self.size) for begin in begins)
        solvers = self.chunking.solvers if len(begins) > 1 and self.chunking.solvers > 1 else 0
        if not self.chunking.senders or len(begins) == 1:
            yield from map_ahead(lambda span: self.solve(self.load(span)), spans, solvers)
            return
        with contextlib.closing(map_ahead(self.load, spans, self.chunking.senders)) as loaded:
            yield from map_ahead(self.solve, loaded, solvers)

    def load(self, span: Span) -> tuple[Span, PyTree]:
        """A chunk's items, and how many of each device's are not padding."""
        each = self.chunking.first.size
        counts = np.clip(span.end - span.begin - each * np.arange(self.site.width), 0, each)
        part = self.batch.items(span), counts.astype(np.int32)
        if self.sends or self._elsewhere(part):
            part = self.site.place(part, self.dtype, split=True)
        return span, part

    def solve(self, loaded: tuple[Span, PyTree]) -> Segment:
        span, part = loaded
        call = self.first_call(part)
        if self.sends and self.size > self.site.width and call.program().memory > self.memory:
            raise _OverBudget
        solved = call.launch()
        tally = devices.on_host(solved.tally).sum(axis=0)
        if tally[len(Status) : -1].any():
            solved = self._finish(solved, part[0])
            tally = devices.on_host(solved.tally).sum(axis=0)
        if jax.process_count() > 1:
            # Gathered now, while all take part, so that one alone can read them later.
            solved = jax.tree.map(devices.on_host, solved)
        return Segment(span.end - span.begin, solved.status, solved.results, tally)

    def first_call(self, part: PyTree) -> Call:
        steps = self._first_steps if self.batch.one_solve else None
        return self._solve_call(self.batch.member, self.chunking.first, part, steps)

    def _solve_call(self, member: Member, shape: Shape, part: PyTree, steps: int | None) -> Call:
        """On the fast path for so many `steps`, or if that is None, with fallbacks."""
        program = chunks.Solve(member, self.batch.marked, shape, with_fallbacks=steps is None)
        most = self.batch.max_steps
        limits = np.array([most if steps is None else steps, most], np.int32)
        return self._call(program, (self.common, limits), part)

    @property
    def _first_steps(self) -> int:
        if self.chunking.sets_slow_aside:
            return min(_FIRST_STEPS, self.batch.max_steps)
        return self.batch.max_steps

    def _finish(self, solved: Solved, items: PyTree) -> Solved:
        """Retry until every member has one of the public statuses."""
        batch = self.batch
        steps = self._first_steps
        while slow := _count(solved, SLOW):
            fills_one_group = slow <= self.chunking.retry.group
            steps = batch.max_steps if fills_one_group else min(4 * steps, batch.max_steps)
            solved = self._retry(solved, SLOW, batch.member, items, steps)
        return self._retry(solved, RETRY_WITH_FALLBACKS, batch.member, items)

    def _retry(
        self, solved: Solved, code: int, member: Member, items: PyTree, steps: int | None = None
    ) -> Solved:
        """Run `member` again for those whose status is `code`."""
        shape = self.chunking.retry
        if code == RETRY_WITH_FALLBACKS:
            shape = self.chunking.hard or shape
        status = solved.status
        for skipped in range(0, _count(solved, code), shape.size):
            wanted = np.array([code, skipped], np.int32)
            rows, part = self._call(chunks.Choose(shape.size), wanted, (status, items)).launch()
            again = self._solve_call(member, shape, part, steps).launch()
            merge = chunks.Merge(self.batch.marked)
            solved = self._call(merge, None, (solved, rows, again)).launch()
        return solved

    def _call(
        self, program: Callable[[PyTree, PyTree], PyTree], shared: PyTree, part: PyTree
    ) -> Call:
        function = chunks.OnEachDevice(program, self.site.mesh)
        return Call(function, self.dtype, (shared, part), self.site)

    def _elsewhere(self, tree: PyTree) -> bool:
        placements = map(devices.placement, jax.tree.leaves(tree))
        return any(place and place.device_set != {self.site.device} for place in placements)


def _count(solved: Solved, code: int) -> int:
    """The most members with this status on any one device."""
    return int(devices.on_host(solved.tally)[:, CODES.index(code)].max())


def map_ahead(function: Callable[[Item], T], items: Iterable[Item], threads: int) -> Generator[T]:
    """`map(function, items)`, with each of `threads` working on an item that is still to come."""
    if not threads:
        yield from map(function, items)
        return
    pending: collections.deque[Future[T]] = collections.deque()
    caller = callers.Caller()
    pool = ThreadPoolExecutor(threads, initializer=callers.adopt, initargs=(caller,))
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        caller.stop()  # whatever still runs is no longer wanted
        pool.shutdown(cancel_futures=True)
