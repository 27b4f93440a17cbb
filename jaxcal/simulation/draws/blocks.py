"""The simulator's draws, as blocks that are summed over one at a time and across devices."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxcal.core import callers
from jaxcal.core.arrays import aligned_zeros
from jaxcal.core.model import is_key
from jaxcal.numerics import layout, trees
from jaxcal.numerics.lanes import select
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.numerics.sizes import ceil_div
from jaxcal.numerics.trees import Struct, static
from jaxcal.runtime import devices
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.programs import Call
from jaxcal.simulation.draws.inputs import Inputs, Sampler
from jaxcal.simulation.draws.laws import Laws
from jaxcal.simulation.draws.sources import INDEPENDENT, Source

T = TypeVar("T")

# A sampler is always asked for this many draws, so that they do not depend on the size of a block.
RUN = 256
_TYPICAL_SHARE = 16
_OBSERVED = 2**31  # the first dimension of the uniforms behind a study's observations


class Plan(NamedTuple):
    """All that is static about the draws."""

    m: int
    block: int  # the draws in a block
    probe: int  # the draws that serve for first guesses and for the check of fit
    sampler: KeyedCode | None
    mesh: Mesh | None = None
    width: int = 1  # the numbers in one draw
    shards: int = 1  # see `Simulation`
    source: Source = INDEPENDENT

    @property
    def blocks(self) -> int:
        """The number of blocks, with empty ones so that devices take equally many."""
        width = self.mesh.size if self.mesh else 1
        return ceil_div(self.filled_blocks, width) * width

    @property
    def filled_blocks(self) -> int:
        """The number of blocks that hold draws."""
        return ceil_div(self.m, self.block)

    @property
    def typical_blocks(self) -> int:
        """The number of first blocks that are a fair sample of all; none if there are few."""
        return self.filled_blocks // _TYPICAL_SHARE if self.shards == 1 else 0


class Block(NamedTuple):
    x: PyTree
    weights: Array  # zero for padding
    numbers: Array  # of the draws


class Draws(Struct):
    plan: Plan = static()
    stored: PyTree  # arrays (blocks, block, ...): the draws, or the leaves that `laws` leaves out
    stored_probe: PyTree  # the same, as arrays (probe, ...)
    stream: PyTree  # two integers that seed the draws
    laws: Laws | None = None
    count: Array | np.int32 | None = None  # the number of draws, where `plan.m` is only a limit
    resampled: Array | None = None  # two integers that seed a bootstrap replicate's weights
    span: AnyArray = None  # if `total` is to take only some blocks: the first, and the end

    @property
    def m(self) -> Array | float:
        return self.plan.m if self.count is None else self.count.astype(float)

    @property
    def kept(self) -> int:
        """How many numbers these draws take, once they are `held`."""
        return self.plan.m * self.plan.width if self._can_hold or self.from_host else 0

    @property
    def from_host(self) -> bool:
        """Whether the host must make some of the draws."""
        if self.laws is None:
            return not self.plan.sampler
        return any(law is None for law in self.laws.each)

    def typical_blocks(self, least: int) -> int | None:
        """How many first blocks are a fair sample of all, if they hold the `least` number of draws."""
        blocks = self.plan.typical_blocks
        return blocks if self.count is None and blocks * self.plan.block >= least else None

    def probe(self, size: int | None = None) -> PyTree:
        """Some of the draws, in no particular order."""
        size = min(size or self.plan.probe, self.plan.probe)
        if self.plan.sampler:
            return self._sample(self.plan.sampler.code, 0, size)
        return self._from_laws(jnp.arange(size), trees.take(self.stored_probe, slice(size)))

    def held(self) -> Draws:
        """These draws, made once for all passes, unless they are too many to keep."""
        plan = self.plan
        if not self._can_hold or not (plan.sampler or self.laws):
            return self

        def put(index: Array, stored: PyTree) -> PyTree:
            x = self._stored_block(index).x
            return jax.tree.map(lambda whole, new: whole.at[index].set(new), stored, x)

        rows, example = (plan.blocks, plan.block), jax.eval_shape(self.probe)
        blank = jax.tree.map(lambda leaf: jnp.zeros(rows + leaf.shape[1:], leaf.dtype), example)
        stored = lax.fori_loop(jnp.int32(0), self._filled_blocks, put, blank)
        if self.stored_probe is None:
            probe = trees.take(trees.join_rows(stored), slice(plan.probe))
        else:
            probe = self.probe()  # ready arrays have their own choice of rows
        plan = plan._replace(sampler=None)
        return dataclasses.replace(self, plan=plan, stored=stored, stored_probe=probe, laws=None)

    def observed(self, key: Array, size: int, from_host: PyTree) -> PyTree:
        """The inputs behind a study's observations: independent of the draws and of each other."""
        if self.plan.sampler:
            return sample(self.plan.sampler.code, key, size)
        if self.laws is None:
            return from_host
        return self.laws.draw(self.stream, jnp.arange(size), from_host, first=_OBSERVED)

    def total(self, of: Callable[[Block], T], merge: Callable[[T, T], T] = trees.add) -> T:
        """`of(block)`, merged over all blocks."""
        if self.span is not None and self.plan.mesh is None:
            return self._total_between(self.span[0], self.span[1], of, merge)
        if self.count is not None:
            return self._total_between(jnp.int32(0), self._filled_blocks, of, merge)
        mesh = self.plan.mesh
        # Any further blocks only even out the devices, so they must not touch the result.
        filled = self.plan.filled_blocks

        def fold(indices: Array, stored: PyTree) -> T:
            one = jax.jit(lambda index, x: of(self._block(index, x)))
            first = trees.take((indices, stored), 0)
            if len(indices) == 1:
                return one(*first)

            @jax.checkpoint  # so that a gradient needs no more memory than a value
            def step(so_far: T, part: tuple[Array, PyTree]) -> tuple[T, None]:
                new = one(*part)
                merged = merge(so_far, new)
                if filled % len(indices):
                    merged = select(part[0] < filled, merged, so_far)
                return select(part[0] == indices[0], new, merged), None

            return lax.scan(step, trees.zeros_like_result(one, *first), (indices, stored))[0]

        indices = jnp.arange(self.plan.blocks, dtype=jnp.int32)
        if mesh is None:
            return fold(indices, self.stored)

        def on_device(indices: Array, stored: PyTree) -> T:
            # Every device merges the same parts in the same order, so all take the same steps.
            parts = lax.all_gather(fold(indices, stored), mesh.axis_names[0])
            others = trees.take(parts, slice(1, ceil_div(filled, len(indices))))
            return lax.scan(lambda a, b: (merge(a, b), None), trees.take(parts, 0), others)[0]

        split = P(mesh.axis_names[0])
        spread = jax.shard_map(on_device, mesh=mesh, in_specs=split, out_specs=P(), check_vma=False)
        return spread(indices, self.stored)

    def ranks(self, numbers: Array) -> Array:
        """The order in which these draws take the rows of recorded conditions."""
        return self.plan.source.ranks(numbers, self._count, self.plan.shards)

    def influence_moments(self, influence: Array, block: Block) -> tuple[Array, ...]:
        """One block's sums for `Source.covariance`, from each draw's influence (draws, k)."""
        return self.plan.source.moments(influence, block.weights, block.numbers, self.plan.shards)

    def agree(self, tree: T) -> T:
        """The first device's copy of what all computed, since a GPU's scatter-add is not exact."""
        mesh = self.plan.mesh
        if mesh is None:
            return tree

        def first(tree: T) -> T:
            return trees.take(lax.all_gather(tree, mesh.axis_names[0]), 0)

        return jax.shard_map(first, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)(tree)

    def on_devices(self, site: devices.Site, dtype: str) -> Draws:
        """These draws, ready for many passes. Of several devices, each takes whole blocks."""
        if self.plan.mesh is not None:
            stored = site.place(self.stored, dtype, split=True)
            return dataclasses.replace(self, stored=stored, stream=site.place(self.stream, dtype))
        site = site._replace(mesh=None)
        # A sampler is the user's way to spend no memory on draws.
        if self.laws is not None and self.plan.m * self.plan.width <= site.layout.held:
            return Call(Draws.held, dtype, (self,), site=site).launch()
        return self if self.stored is None else site.place(self, dtype)

    def undivided(self) -> Draws:
        """These draws whole, for a batch, whose members each run on one device."""
        if self.plan.mesh is None:
            return self
        plan = self.plan._replace(mesh=None)
        stored = jax.tree.map(lambda leaf: devices.on_host(leaf)[: plan.blocks], self.stored)
        stream = devices.on_host(self.stream)
        return dataclasses.replace(self, plan=plan, stored=stored, stream=stream)

    def head(self, blocks: int) -> Block:
        """The first blocks, joined."""
        parts = jnp.arange(blocks, dtype=jnp.int32), trees.take(self.stored, slice(blocks))
        joined = trees.join_rows(lax.map(lambda part: self._block(*part), parts))
        return trees.take(joined, slice(self.plan.m))

    @property
    def _can_hold(self) -> bool:
        return self.plan.m * self.plan.width <= layout.current().held

    @property
    def _count(self) -> Array:
        return jnp.int32(self.plan.m if self.count is None else self.count)

    @property
    def _filled_blocks(self) -> Array:
        return (self._count - 1) // self.plan.block + 1

    def _total_between(
        self, first: Array, end: Array, of: Callable[[Block], T], merge: Callable[[T, T], T]
    ) -> T:
        """As `total`, in a loop whose length is data. JAX has no gradient for that."""
        one = jax.jit(lambda index: of(self._stored_block(index)))

        def goes_on(state: tuple[Array, T]) -> Array:
            return (state[0] < end) & jnp.logical_not(callers.has_left(state[0]))

        def step(state: tuple[Array, T]) -> tuple[Array, T]:
            index, so_far = state
            new = one(index)
            return index + 1, select(index == first, new, merge(so_far, new))

        blank = trees.zeros_like_result(one, jnp.int32(0))
        return lax.while_loop(goes_on, step, (first, blank))[1]

    def _stored_block(self, index: Array) -> Block:
        x = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, index, 0, False), self.stored)
        return self._block(index, x)

    def _block(self, index: Array, x: PyTree) -> Block:
        plan = self.plan
        numbers = index * plan.block + jnp.arange(plan.block, dtype=jnp.int32)
        real = numbers < self._count

        # Padding repeats a real draw, so that it cannot fail alone.
        def padded(x: PyTree) -> PyTree:
            return jax.vmap(select, (0, 0, None))(real, x, trees.take(x, 0))

        if plan.sampler:
            x = self._sample(plan.sampler.code, index * (plan.block // RUN), plan.block)
            # The branch also keeps XLA from repeating the sampler's arithmetic at each use.
            x = lax.cond(real[-1], lambda x: x, padded, x)
        else:
            x = self._from_laws(jnp.where(real, numbers, 0), x)
        weights = real.astype(float)
        if self.span is not None and plan.mesh is not None:  # where every block is worked out
            weights *= (index >= self.span[0]) & (index < self.span[1])
        if self.resampled is not None:
            weights *= plan.source.bootstrap_weights(self.resampled, numbers, plan.shards)
        return Block(x, weights, numbers)

    def _from_laws(self, numbers: Array, from_host: PyTree) -> PyTree:
        if self.laws is None:
            return from_host
        x = self.laws.draw(self.stream, numbers, from_host, self.plan.source, self.plan.shards)
        return jax.tree.map(lax.optimization_barrier, x)

    def _sample(self, sampler: Sampler, first_run: Array | int, size: int) -> PyTree:
        key = jax.random.fold_in(jax.random.key(self.stream[0]), self.stream[1])
        runs = first_run + jnp.arange(ceil_div(size, RUN), dtype=jnp.int32)
        x = jax.vmap(lambda run: sample(sampler, jax.random.fold_in(key, run), RUN))(runs)
        return trees.take(trees.join_rows(x), slice(size))


def sample(sampler: Sampler, key: Array, size: int) -> PyTree:
    """The sampler's draws, with integers as floats, as for all other data."""
    draws = sampler(key, size)
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(draws)]
    if not shapes or any(shape[:1] != (size,) for shape in shapes):
        raise ValueError(
            f"inputs: sampler(key, {size}) must return arrays with {size} draws on their first axis, "
            f"but their shapes are {shapes}."
        )

    def as_data(leaf: Array) -> Array:
        if is_key(leaf):
            return jax.random.key_data(leaf)
        return leaf if leaf.dtype.kind in "bc" else leaf.astype(float)

    return jax.tree.map(as_data, draws)


def unmade_draws(inputs: Inputs, plan: Plan, seed: int, stream: int = 0) -> Draws:
    """The draws of one stream, without whatever part of them the host must make."""
    return Draws(plan, None, None, np.array([seed, stream], np.uint32), inputs.laws)


def make_draws(inputs: Inputs, plan: Plan, seed: int, stream: int = 0) -> Draws:
    """The draws of one stream: the same for every `theta`, and for any number of devices."""
    # Ready arrays may be sorted, so their first rows need not be typical.
    choose = np.random.default_rng(0).choice
    ready = inputs.ready or 0
    subset = choose(ready, plan.m, replace=False) if ready > plan.m else None
    x = inputs.host_part(plan.m, (seed, stream), subset)
    rows = choose(plan.m, plan.probe, replace=False) if ready else np.arange(plan.probe)
    probe = trees.take(x, rows)
    leaving, coming = _exchanges(plan.typical_blocks * plan.block if ready else 0, plan.m)
    leaves, structure = jax.tree.flatten(x)
    del x  # so that only one leaf at a time is held twice
    for i, leaf in enumerate(leaves):
        # Aligned, so that a CPU reads it where it is. Padding repeats a real draw.
        shape = plan.blocks * plan.block, *leaf.shape[1:]
        leaves[i] = padded = aligned_zeros(math.prod(shape), leaf.dtype).reshape(shape)
        padded[: plan.m], padded[plan.m :] = leaf, leaf[0]
        padded[leaving], padded[coming] = leaf[coming], leaf[leaving]
    stored = trees.split_rows(jax.tree.unflatten(structure, leaves), plan.block)
    draws = unmade_draws(inputs, plan, seed, stream)
    return dataclasses.replace(draws, stored=stored, stored_probe=probe)


def _exchanges(size: int, m: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to exchange, so that the first `size` of `m` are a stratified sample of all."""
    stratum = m // max(size, 1)
    chosen = np.arange(size) * stratum + np.random.default_rng(0).integers(stratum, size=size)
    stays = np.zeros(size, bool)
    stays[chosen[chosen < size]] = True
    return np.flatnonzero(~stays), chosen[chosen >= size]
