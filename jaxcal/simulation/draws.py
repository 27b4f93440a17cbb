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

from jaxcal.numerics.lanes import select
from jaxcal.runtime import devices
from jaxcal.runtime.fingerprint import Pinned
from jaxcal.simulation.inputs import Inputs

T = TypeVar("T")

# A sampler is always asked for this many draws, so that they do not depend on the size of a block.
RUN = 256


class Plan(NamedTuple):
    m: int
    block: int
    probe: int  # how many draws serve for first guesses and for the check of fit
    sampler: Pinned | None
    mesh: Mesh | None = None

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
    stored: Any  # arrays (blocks, block, ...), or None for a sampler
    chosen: Any  # arrays (probe, ...), or None for a sampler
    stream: Any  # two integers that seed the sampler
    resampled: Any = None  # the key of a bootstrap replicate's weights

    def probe(self, size: int | None = None) -> Any:
        """Some of the draws, in no particular order."""
        size = min(size or self.plan.probe, self.plan.probe)
        x = self._sample(0, size) if self.plan.sampler else self.chosen
        return jax.tree.map(lambda leaf: leaf[:size], x)

    def total(self, of: Callable[[Block], T], merge: Callable[[T, T], T] | None = None) -> T:
        """`of(block)`, summed or else merged over all blocks."""
        merge = merge or (lambda a, b: jax.tree.map(jnp.add, a, b))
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

    def divided(self, dtype: str) -> Draws:
        """These draws on the devices, each of which takes whole blocks."""
        if self.plan.mesh is None and devices.count() > 1:
            return self
        stored = devices.place(self.stored, dtype, split=True)
        return dataclasses.replace(self, stored=stored, stream=devices.place(self.stream, dtype))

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

    def _block(self, index: Array, x: Any) -> Block:
        plan = self.plan
        numbers = index * plan.block + jnp.arange(plan.block, dtype=jnp.int32)
        weights = (numbers < plan.m).astype(float)
        if plan.sampler:
            x = self._sample(index * (plan.block // RUN), plan.block)

            def padded(x: Any) -> Any:
                # Padding repeats a real draw, as in stored blocks, so that it cannot fail alone.
                first = jax.tree.map(lambda leaf: leaf[0], x)
                return jax.vmap(select, (0, 0, None))(numbers < plan.m, x, first)

            # The branch also keeps XLA from repeating the sampler's arithmetic at each use.
            x = lax.cond(numbers[-1] < plan.m, lambda x: x, padded, x)
        if self.resampled is not None:
            # Double or nothing has the mean and variance of a resampling's counts.
            bits = jax.random.bits(
                jax.random.fold_in(self.resampled, index), (-(-plan.block // 32), 1), "uint32"
            )
            kept = (bits >> jnp.arange(32, dtype="uint32")) & 1
            weights = weights * 2 * kept.ravel()[: plan.block]
        return Block(x, weights, numbers)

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


def make_draws(inputs: Inputs, plan: Plan, seed: int, stream: int = 0) -> Draws:
    """The draws of one stream: the same for every `theta`, and for any number of devices."""
    numbers = np.array([seed, stream], np.uint32)
    if plan.sampler:
        return Draws(plan, None, None, numbers)
    # Ready arrays may be sorted, so their first rows need not be typical.
    choose = np.random.default_rng(0).choice
    ready = inputs.ready or 0
    subset = choose(ready, plan.m, replace=False) if ready > plan.m else None
    x = inputs.draw(plan.m, (seed, stream), subset)
    rows = choose(plan.m, plan.probe, replace=False) if ready else np.arange(plan.probe)
    chosen = jax.tree.map(lambda leaf: leaf[rows], x)
    leaves, structure = jax.tree.flatten(x)
    del x
    for i, leaf in enumerate(leaves):
        padding = np.broadcast_to(leaf[:1], (plan.blocks * plan.block - plan.m, *leaf.shape[1:]))
        leaves[i] = np.concatenate([leaf, padding]).reshape(
            plan.blocks, plan.block, *leaf.shape[1:]
        )
    return Draws(plan, jax.tree.unflatten(structure, leaves), chosen, numbers)
