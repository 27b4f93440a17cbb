"""A study's function `generate`, and the data that it returns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.arrays import inexact
from jaxcal.core.options import CommonOptions, Options
from jaxcal.runtime.binding import explain
from jaxcal.runtime.fingerprint import KeyedCode, fingerprint
from jaxcal.runtime.programs import run
from jaxcal.runtime.tracing import with_trace
from jaxcal.simulation.draws.randomness import check_generate

DATA_STREAM = 2**31  # folded into a replication's key, which keeps its data apart from its draws


class Generated(NamedTuple):
    y: Any
    x: Any = None
    weights: Any = None
    left_censored: Any = None
    right_censored: Any = None
    clusters: Any = None

    @property
    def has_sampling(self) -> bool:
        parts = self.weights, self.left_censored, self.right_censored, self.clusters
        return any(part is not None for part in parts)


class Generator:
    """A study's function `generate`, checked and fingerprinted."""

    def __init__(self, generate: Callable[[Array], Any], options: CommonOptions) -> None:
        if not callable(generate):
            raise TypeError("generate must be a function of a JAX random key.")
        self._seed = np.uint32(options.seed)
        self._dtype = dtype = options.dtype

        def probe(seed: Array) -> Generated:
            return call_generate(generate, jax.random.key(seed))

        try:
            self.code = fingerprint(generate, probe, (np.uint32(0),), dtype)
            self._shapes = with_trace(probe, (np.uint32(0),), dtype, lambda traced: traced.out_info)
            check_generate(lambda seed: probe(seed).y, dtype)
        except TypeError as error:
            explain(error, "function generate")
            raise

    @functools.cached_property
    def first(self) -> Generated:
        """The data of replication 0."""
        return run(_first_generated, self._dtype, self.code, self._seed)

    def stand_in(self) -> Generated:
        """Finite data of the right shapes, to build the problem from."""
        ones = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), self._shapes)
        if ones.x is None:
            return ones
        # A model may number by its inputs, which only real ones can check.
        x = jax.tree.map(lambda leaf: np.where(np.isfinite(leaf), leaf, True), self.first.x)
        return ones._replace(x=x)


def check_fixed_options(options: CommonOptions, made: Generated) -> None:
    """Refuse those that cannot be the same in every replication."""
    for name in ("left_censored", "right_censored"):
        if getattr(options, name) is not None:
            raise ValueError(
                f"A study takes no fixed {name}, since which values are censored depends on each "
                f'sample. Have generate return a dict with "y" and "{name}".'
            )
    for name in ("weights", "clusters"):
        if getattr(options, name) is not None and getattr(made, name) is not None:
            raise ValueError(f"generate returns {name}, so the study takes no {name}= of its own.")


def with_stand_ins(options: Options, made: Generated) -> Options:
    """With stand-ins for the options that each replication generates.

    Their values are distinct, since equal weights or labels would be simplified away.
    """
    changes = {"left_censored": made.left_censored, "right_censored": made.right_censored}
    for name in ("weights", "clusters"):
        values = getattr(made, name)
        if values is not None:
            changes[name] = 1 + np.arange(values.size).reshape(values.shape)
    size = made.y.size
    if made.weights is not None and made.weights.shape == (size, size):
        changes["weights"] = np.eye(size)
    return dataclasses.replace(options, **changes)


def data_key(seed: Array | np.uint32, number: Array | int) -> Array:
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), number + 1), DATA_STREAM)


def _first_generated(generate: KeyedCode, seed: Array) -> Generated:
    return call_generate(generate.code, data_key(seed, 0))


def call_generate(generate: Callable[[Array], Any], key: Array) -> Generated:
    made = generate(key)
    if isinstance(made, Mapping):
        if "y" not in made or not made.keys() <= set(Generated._fields):
            raise ValueError(
                f"generate returns a dict of {', '.join(map(str, made))}. It needs y, and may have "
                "x, weights, left_censored, right_censored and clusters."
            )
    elif isinstance(made, tuple) and len(made) == 2:
        made = {"x": made[0], "y": made[1]}
    else:
        made = {"y": made}
    weights = made.get("weights")
    return Generated(
        y=inexact(made["y"]),
        x=jax.tree.map(inexact, made.get("x")),
        weights=None if weights is None else jnp.array(weights, float),
        **{
            name: jnp.asarray(made[name])
            for name in made.keys() - {"y", "x", "weights"}
            if made[name] is not None
        },
    )
