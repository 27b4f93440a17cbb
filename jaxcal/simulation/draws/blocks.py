"""The simulator's draws, as blocks that are summed over one at a time and across devices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from jaxcal.numerics import layout
from jaxcal.numerics.lanes import select
from jaxcal.runtime import devices
from jaxcal.runtime.devices import Site
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.programs import Call
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.draws.laws import Laws
from jaxcal.simulation.draws.uniforms import random_words

T = TypeVar("T")

# A sampler is always asked for this many draws, so that they do not depend on the size of a block.
RUN = 256
_OBSERVED = 2**31  # the first dimension of the uniforms behind a study's observations


class Plan(NamedTuple):
    m: int
    block: int
    probe: int  # how many draws serve for first guesses and for the check of fit
    sampler: KeyedCode | None
    mesh: Mesh | None = None
    width: int = 1  # the numbers in one draw

    @property
    def blocks(self) -> int:
        """The number of blocks, with empty ones so that devices take equally many."""
        width = self.mesh.size if self.mesh else 1
        return -(-self.m // (self.block * width)) * width


class Block(NamedTuple):
    x: Any
    weights: Array  # zero for padding
    numbers: Array  # of the draws


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draws:
    plan: Plan = dataclasses.field(metadata={"static": True})
    stored: Any  # arrays (blocks, block, ...): the draws, or the leaves that `laws` leaves out
    chosen: Any  # the same, as arrays (probe, ...)
    stream: Any  # two integers that seed the draws
    laws: Laws | None = None
    count: Any = None  # the number of draws, where `plan.m` is only the most that there may be
    resampled: Any = None  # two integers that seed a bootstrap replicate's weights

    @property
    def m(self) -> Any:
        return self.plan.m if self.count is None else self.count.astype(float)

    @property
    def kept(self) -> int:
        """How many numbers these draws take, once they are `held`."""
        return self.plan.m * self.plan.width if self._can_hold or self.from_host else 0

    @property
    def from_host(self) -> bool:
        """Whether the host must make some of the draws."""
        return not self.plan.sampler and (
            self.laws is None or any(law is None for law in self.laws.each)
        )

    def probe(self, size: int | None = None) -> Any:
        """Some of the draws, in no particular order."""
        size = min(size or self.plan.probe, self.plan.probe)
        if self.plan.sampler:
            return self._sample(0, size)
        x = jax.tree.map(lambda leaf: leaf[:size], self.chosen)
        return x if self.laws is None else self._from_laws(jnp.arange(size), x)

    def held(self) -> Draws:
        """These draws, made once for all passes, unless they are too many to keep."""
        if not self._can_hold or not (self.plan.sampler or self.laws):
            return self
        plan, size = self.plan, self.plan.blocks * self.plan.block

        def put(index: Array, stored: Any) -> Any:
            x = self._block(index, self._stored_at(index)).x
            return jax.tree.map(lambda whole, new: whole.at[index].set(new), stored, x)

        shapes = jax.eval_shape(self.probe)
        blank = jax.tree.map(
            lambda leaf: jnp.zeros((plan.blocks, plan.block, *leaf.shape[1:]), leaf.dtype), shapes
        )
        stored = lax.fori_loop(jnp.int32(0), self._filled, put, blank)
        chosen = jax.tree.map(
            lambda leaf: leaf.reshape(size, *leaf.shape[2:])[: plan.probe], stored
        )
        if self.chosen is not None:
            chosen = self.probe()  # ready arrays have their own choice of rows
        plan = plan._replace(sampler=None)
        return dataclasses.replace(self, plan=plan, stored=stored, chosen=chosen, laws=None)

    def observed(self, key: Array, size: int, from_host: Any) -> Any:
        """The inputs behind a study's observations, which are independent of the draws."""
        if self.plan.sampler:
            return sample(self.plan.sampler.code, key, size)
        if self.laws is None:
            return from_host
        return self.laws.draw(self.stream, jnp.arange(size), from_host, _OBSERVED)

    def total(self, of: Callable[[Block], T], merge: Callable[[T, T], T] | None = None) -> T:
        """`of(block)`, summed or else merged over all blocks."""
        merge = merge or (lambda a, b: jax.tree.map(jnp.add, a, b))
        if self.count is not None:
            return self._total_of_some(of, merge)
        # The blocks beyond these only even out the devices, so they must not touch the result.
        mesh, filled = self.plan.mesh, self.plan._replace(mesh=None).blocks

        def fold(indices: Array, stored: Any) -> T:
            @jax.jit
            def one(index: Array, x: Any) -> T:
                return of(self._block(index, x))

            parts = indices, stored
            first = jax.tree.map(lambda leaf: leaf[0], parts)
            if len(indices) == 1:
                return one(*first)

            @jax.checkpoint  # so that a gradient needs no more memory than a value
            def step(so_far: T, part: Any) -> tuple[T, None]:
                new = one(*part)
                merged = merge(so_far, new)
                if filled % len(indices):
                    merged = select(part[0] < filled, merged, so_far)
                return select(part[0] == indices[0], new, merged), None

            blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, *first))
            return lax.scan(step, blank, parts)[0]

        indices = jnp.arange(self.plan.blocks, dtype=jnp.int32)
        if mesh is None:
            return fold(indices, self.stored)

        def on_device(indices: Array, stored: Any) -> T:
            # Every device merges the same parts in the same order, so all take the same steps.
            parts = lax.all_gather(fold(indices, stored), mesh.axis_names[0])
            others = slice(1, -(-filled // len(indices)))
            first, rest = (jax.tree.map(lambda leaf, s=s: leaf[s], parts) for s in (0, others))
            return lax.scan(lambda a, b: (merge(a, b), None), first, rest)[0]

        split = P(mesh.axis_names[0])
        spread = jax.shard_map(on_device, mesh=mesh, in_specs=split, out_specs=P(), check_vma=False)
        return spread(indices, self.stored)

    def agree(self, tree: T) -> T:
        """The first device's copy of what all computed, since a GPU's scatter-add is not exact."""
        mesh = self.plan.mesh
        if mesh is None:
            return tree

        def first(tree: T) -> T:
            return jax.tree.map(lambda leaf: lax.all_gather(leaf, mesh.axis_names[0])[0], tree)

        return jax.shard_map(first, mesh=mesh, in_specs=P(), out_specs=P(), check_vma=False)(tree)

    def on_devices(self, site: Site, dtype: str) -> Draws:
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
        stored = jax.tree.map(lambda leaf: leaf[:blocks], self.stored)
        parts = lax.map(
            lambda part: self._block(*part), (jnp.arange(blocks, dtype=jnp.int32), stored)
        )
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[: self.plan.m], parts)

    @property
    def _can_hold(self) -> bool:
        return self.plan.m * self.plan.width <= layout.current().held

    @property
    def _filled(self) -> Array:
        """How many blocks have draws."""
        count = jnp.int32(self.plan.m if self.count is None else self.count)
        return (count - 1) // self.plan.block + 1

    def _stored_at(self, index: Array) -> Any:
        return jax.tree.map(
            lambda leaf: lax.dynamic_index_in_dim(leaf, index, 0, False), self.stored
        )

    def _total_of_some(self, of: Callable[[Block], T], merge: Callable[[T, T], T]) -> T:
        """As `total`, in a loop whose length is data. JAX has no gradient for that."""

        @jax.jit
        def one(index: Array) -> T:
            return of(self._block(index, self._stored_at(index)))

        def step(index: Array, so_far: T) -> T:
            new = one(index)
            return select(index == 0, new, merge(so_far, new))

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, jnp.int32(0)))
        return lax.fori_loop(jnp.int32(0), self._filled, step, blank)

    def _block(self, index: Array, x: Any) -> Block:
        plan = self.plan
        first = index * plan.block
        numbers = first + jnp.arange(plan.block, dtype=jnp.int32)
        # Padding repeats a real draw, so that it cannot fail alone.
        real = numbers < (plan.m if self.count is None else self.count)
        if plan.sampler:
            x = self._sample(index * (plan.block // RUN), plan.block)

            def padded(x: Any) -> Any:
                return jax.vmap(select, (0, 0, None))(real, x, jax.tree.map(lambda a: a[0], x))

            # The branch also keeps XLA from repeating the sampler's arithmetic at each use.
            x = lax.cond(real[-1], lambda x: x, padded, x)
        elif self.laws is not None:
            x = self._from_laws(jnp.where(real, numbers, 0), x)
        weights = real.astype(float)
        if self.resampled is not None:
            weights = weights * self._bootstrap_weights(first)
        return Block(x, weights, numbers)

    def _bootstrap_weights(self, first: Array) -> Array:
        """0 or 2: mean 1 and variance 1, like multinomial counts. Draw `j` takes the `j`th bit."""
        places = first // 32 + jnp.arange(self.plan.block // 32 + 2, dtype=jnp.int32)
        words = random_words(self.resampled, places, jnp.zeros(1, jnp.uint32))
        bits = (words >> jnp.arange(32, dtype=jnp.uint32)) & 1
        return 2 * lax.dynamic_slice_in_dim(bits.ravel(), first % 32, self.plan.block)

    def _from_laws(self, numbers: Array, from_host: Any) -> Any:
        assert self.laws is not None
        return jax.tree.map(
            lax.optimization_barrier, self.laws.draw(self.stream, numbers, from_host)
        )

    def _sample(self, first_run: Array | int, size: int) -> Any:
        sampler, key = self.plan.sampler, stream_key(self.stream)
        assert sampler is not None
        runs = first_run + jnp.arange(-(-size // RUN), dtype=jnp.int32)
        x = jax.vmap(lambda run: sample(sampler.code, jax.random.fold_in(key, run), RUN))(runs)
        return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], x)


def stream_key(stream: Any) -> Array:
    return jax.random.fold_in(jax.random.key(stream[0]), stream[1])


def sample(sampler: Callable[[Array, int], Any], key: Array, size: int) -> Any:
    """The sampler's draws, with integers as floats, as for all other data."""
    draws = sampler(key, size)
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(draws)]
    if not shapes or any(shape[:1] != (size,) for shape in shapes):
        raise ValueError(
            f"inputs: sampler(key, {size}) must return arrays with {size} draws on their first axis, "
            f"but their shapes are {shapes}."
        )
    return jax.tree.map(lambda leaf: leaf if leaf.dtype.kind in "bc" else leaf.astype(float), draws)


def unmade_draws(inputs: Inputs, plan: Plan, seed: int, stream: int = 0) -> Draws:
    """The draws of one stream, without whatever part of them the host must make."""
    return Draws(plan, None, None, np.array([seed, stream], np.uint32), inputs.laws)


def make_draws(inputs: Inputs, plan: Plan, seed: int, stream: int = 0) -> Draws:
    """The draws of one stream: the same for every `theta`, and for any number of devices."""
    draws = unmade_draws(inputs, plan, seed, stream)
    # Ready arrays may be sorted, so their first rows need not be typical.
    choose = np.random.default_rng(0).choice
    ready = inputs.ready or 0
    subset = choose(ready, plan.m, replace=False) if ready > plan.m else None
    x = inputs.host_part(plan.m, (seed, stream), subset)
    rows = choose(plan.m, plan.probe, replace=False) if ready else np.arange(plan.probe)
    chosen = jax.tree.map(lambda leaf: leaf[rows], x)
    leaves, structure = jax.tree.flatten(x)
    del x
    for i, leaf in enumerate(leaves):
        padding = np.broadcast_to(leaf[:1], (plan.blocks * plan.block - plan.m, *leaf.shape[1:]))
        leaves[i] = np.concatenate([leaf, padding]).reshape(
            plan.blocks, plan.block, *leaf.shape[1:]
        )
    return dataclasses.replace(draws, stored=jax.tree.unflatten(structure, leaves), chosen=chosen)
