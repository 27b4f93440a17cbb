"""The user's functions of a random key: samplers, and a study's `generate`.

JAX runs such a function once, to trace it. Whatever it draws by other means than its key is then a
constant, so one that does is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxcal.core.caching import BoundedCache
from jaxcal.core.model import is_key
from jaxcal.numerics.jaxprs import operations, reached_from
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.binding import explain
from jaxcal.runtime.fingerprint import KeyedCode, fingerprint
from jaxcal.runtime.tracing import captured_arrays, with_trace
from jaxcal.simulation.draws.blocks import RUN, sample
from jaxcal.simulation.draws.inputs import Sampler

_SEED = np.uint32(0)
_EXAMPLES: BoundedCache[PyTree] = BoundedCache()


class _Trace(NamedTuple):
    follows: list[bool]  # whether each array of the result depends on the key
    constants: list[bytes]


def from_seed(sampler: Sampler, seed: jax.Array, size: int = RUN) -> PyTree:
    return sample(sampler, jax.random.key(seed), size)


def pin_sampler(sampler: Sampler | None, dtype: str | None) -> KeyedCode | None:
    if sampler is None:
        return None
    return fingerprint(sampler, functools.partial(from_seed, sampler), (_SEED,), dtype)


def sampler_example(sampler: Sampler, dtype: str, real: bool) -> PyTree:
    """One draw of a sampler that passes its check; zeros of its shape, unless it must be `real`."""
    two = functools.partial(from_seed, sampler, size=2)

    def checked() -> PyTree:
        check_sampler(sampler, dtype)
        if real:
            return jax.tree.map(lambda leaf: np.array(leaf)[0, ...], _evaluated(two, dtype))
        shapes = with_trace(two, (_SEED,), dtype, lambda traced: traced.out_info)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape[1:], leaf.dtype), shapes)

    try:
        return _EXAMPLES.get((fingerprint(sampler, two, (_SEED,), dtype).key, dtype, real), checked)
    except TypeError as error:
        explain(error, "sampler")
        raise


def check_sampler(sampler: Sampler, dtype: str) -> None:
    run = functools.partial(from_seed, sampler)
    follows = _following(run, dtype)
    if follows and all(follows):
        return
    if any(follows):
        # The others may be constants, a few levels or a grid.
        pairs = zip(jax.tree.leaves(_evaluated(run, dtype)), follows, strict=True)
        if not any(_looks_drawn(np.asarray(leaf)) for leaf, own in pairs if not own):
            return
    raise ValueError(
        "inputs: the sampler does not take all its randomness from its key, so the same "
        f"{RUN} draws would be used over and over. Draw with jax.random, as in "
        "jax.random.normal(key, (size,)). To draw with NumPy, pass the draws as arrays; or pass "
        "scipy.stats distributions."
    )


def check_generate(observations: Callable[[jax.Array], PyTree], dtype: str) -> None:
    """`observations` takes a seed, and gives the `y` that the user's `generate` makes from its key."""
    if not any(_following(observations, dtype)):
        raise ValueError(
            "generate does not take all its randomness from its key, so replications would share "
            "their data. Draw with jax.random, as in jax.random.normal(key, (n,)), and not with "
            "NumPy, SciPy or a key of its own."
        )


def _evaluated(function: Callable[[jax.Array], PyTree], dtype: str) -> PyTree:
    return with_trace(function, (_SEED,), dtype, lambda traced: traced.lower().compile()(_SEED))


def _following(function: Callable[[jax.Array], PyTree], dtype: str) -> list[bool]:
    """Whether each result depends on the seed. Empty if `function` also draws by other means."""

    def read(traced: jax.stages.Traced) -> _Trace:
        jaxpr = traced.jaxpr.jaxpr
        variables = [*jaxpr.outvars, *(v for e in operations(jaxpr.eqns) for v in e.invars)]
        literals = [variable.val for variable in variables if isinstance(variable, core.Literal)]
        arrays = [a for a in captured_arrays(traced.jaxpr) if _is_numbers(a)]
        reached = reached_from(jaxpr, [True])
        follows = [id(variable) in reached for variable in jaxpr.outvars]
        return _Trace(follows, [np.asarray(a).tobytes() for a in literals + arrays])

    first, second = (with_trace(function, (_SEED,), dtype, read) for _ in range(2))
    return first.follows if first == second else []


def _is_numbers(array: jax.Array) -> bool:
    return not is_key(array) and not isinstance(array, jax.core.Tracer)


def _looks_drawn(values: np.ndarray) -> bool:
    """Whether some column has mostly distinct values, in no order."""
    columns = values.real.reshape(len(values), -1).astype(float).T
    return any(
        len(np.unique(column)) > len(column) // 2 and 0.2 < np.mean(np.diff(column) > 0) < 0.8
        for column in columns
    )
