"""Refusing a user's function whose randomness does not come from the key that it is given.

JAX runs the function once, to trace it. Whatever it draws by other means is then a constant.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxcal.core.model import is_key
from jaxcal.numerics.jaxprs import operations, reached_from
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.tracing import captured_arrays, with_trace
from jaxcal.simulation.draws.blocks import RUN, sample
from jaxcal.simulation.draws.inputs import Sampler

_SEED = np.uint32(0)


class _Trace(NamedTuple):
    follows: list[bool]  # whether each array of the result depends on the key
    constants: list[bytes]


def check_sampler(sampler: Sampler, dtype: str) -> None:
    def run(seed: jax.Array) -> PyTree:
        return sample(sampler, jax.random.key(seed), RUN)

    follows = _following(run, dtype)
    if follows and all(follows):
        return
    if any(follows):
        # The others may be constants, a few levels or a grid.
        leaves = with_trace(run, (_SEED,), dtype, lambda traced: traced.lower().compile()(_SEED))
        pairs = zip(jax.tree.leaves(leaves), follows, strict=True)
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
