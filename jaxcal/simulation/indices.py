"""Refusing a simulator whose output depends on an index that is out of range."""

from __future__ import annotations

import jax
import numpy as np
from jax import Array

from jaxcal.core.model import Model
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.indices import check_indices
from jaxcal.runtime.programs import run
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.draws.randomness import from_seed, pin_sampler

_DRAWS = 2**14
_MOST_NUMBERS = 2**24  # in the simulator's largest array, over all draws


def check_simulator(model: Model, vector: np.ndarray, inputs: Inputs, recorded: PyTree) -> None:
    """Check a sample of the draws, which take the rows of the `recorded` conditions in turn."""
    if not model.traits.has_lookups:
        return
    if inputs.sampler is None:
        most = max(2, _MOST_NUMBERS // model.traits.width)
        size = min(inputs.ready or _DRAWS, most)
        # Ready arrays may be sorted, so the rows are spread over all of them.
        rows = np.linspace(0, inputs.ready - 1, size).astype(int) if inputs.ready else None
        draws = inputs.draw(size, (0,), rows)
    else:
        draws = run(_sampled, model.dtype, pin_sampler(inputs.sampler, model.dtype), np.uint32(0))
    if recorded:
        draws = {**draws, **recorded}
        numbers = np.arange(max(map(len, jax.tree.leaves(draws))))
        draws = jax.tree.map(lambda leaf: np.asarray(leaf)[numbers % len(leaf)], draws)
    check_indices(model, draws, vector)


def _sampled(sampler: KeyedCode, seed: Array) -> PyTree:
    return from_seed(sampler.code, seed, _DRAWS)
