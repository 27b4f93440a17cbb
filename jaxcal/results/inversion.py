"""From a fit and new readings to the inputs behind them."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcal.core.arrays import as_array, first_position, squeezed
from jaxcal.core.status import JaxcalWarning, warn
from jaxcal.fitting.linear import linear_model
from jaxcal.fitting.problem import LeastSquares
from jaxcal.inference.inverse import Inverse
from jaxcal.numerics.namespace import PyTree

_BLOCKS = 2**10, 2**15  # inputs at a time, so that two programs serve any number of readings


class ScalarInput:
    """The one input that varies between a fit's observations."""

    def __init__(self, problem: LeastSquares) -> None:
        self.is_design = problem.model.function is linear_model
        self.leaves, self.structure = jax.tree.flatten(problem.x)
        if self.is_design:
            self.leaves = list(problem.x.T)
        reads = (True,) * len(self.leaves) if self.is_design else problem.model.traits.reads
        read = itertools.compress(enumerate(self.leaves), reads)
        varying = [i for i, leaf in read if (leaf != leaf.flat[0]).any()]
        shape = squeezed(problem.y.shape)
        is_scalar = len(varying) == 1 and self.leaves[varying[0]].dtype.kind == "f"
        is_curve = is_scalar and squeezed(self.leaves[varying[0]].shape) == shape
        if not is_curve or problem.y.dtype.kind == "c":
            raise ValueError(
                "invert needs a curve of one real input and one real output, but this fit has x of "
                f"shapes {[leaf.shape for leaf in jax.tree.leaves(problem.x)]}, in which "
                f"{len(varying)} parts vary, and y of shape {problem.y.shape}. Use jc.fit with a "
                "model of that one input."
            )
        self.position = varying[0]
        self.values = self.leaves[self.position]

    def with_values(self, values: np.ndarray) -> PyTree:
        """The model's `x`, from a vector of the input."""
        values = values.reshape(-1, *[1] * (self.values.ndim - 1))
        leaves = [
            np.full_like(values, leaf.flat[0]) if leaf.shape == self.values.shape else leaf
            for leaf in self.leaves
        ]
        leaves[self.position] = values
        if self.is_design:
            return np.column_stack(leaves)
        return jax.tree.unflatten(self.structure, leaves)


def in_blocks(
    function: Callable[[np.ndarray], tuple[np.ndarray, ...]], points: np.ndarray
) -> list[np.ndarray]:
    """`function` of any number of points. It gets them in rising order, as an ODE needs."""
    size = _BLOCKS[0] if len(points) <= 4 * _BLOCKS[0] else _BLOCKS[1]
    order = np.argsort(points)
    blocks = np.pad(points[order], (0, -len(points) % size), mode="edge").reshape(-1, size)
    found = np.concatenate([function(block) for block in blocks], axis=1)
    unsorted = np.empty((len(found), len(points)))
    unsorted[:, order] = found[:, : len(points)]
    return list(unsorted)


def read_within(within: Any, known: np.ndarray) -> tuple[float, float]:
    if within is None:
        return known.min(), known.max()
    limits = as_array(within, "within")
    if limits.shape != (2,) or not (np.isfinite(limits).all() and limits[0] < limits[1]):
        raise ValueError(
            f"within must be (low, high), finite and with low below high, not {within!r}."
        )
    return limits[0], limits[1]


def raise_or_warn(found: Inverse, readings: np.ndarray, within: tuple[float, float]) -> None:
    """Of readings that have no solution, or several. One that is NaN in an array is only missing."""
    solutions = found.solutions.reshape(readings.shape)
    bad = (solutions != 1) & (~np.isnan(readings) | (readings.ndim == 0))
    if not bad.any():
        return
    span = f"for x from {within[0]:g} to {within[1]:g}"
    if solutions[bad][0]:
        cause = (
            f"the curve takes that value {solutions[bad][0]} times {span}. Choose one branch "
            "with within=(low, high)"
        )
    else:
        cause = (
            f"the curve runs only from {found.reach[0]:g} to {found.reach[1]:g} {span}. To "
            "extrapolate, pass a wider within=(low, high)"
        )
    if readings.ndim == 0:
        raise ValueError(f"y0 is {readings:g}, but {cause}.")
    warn(
        f"{bad.sum():,} of the {bad.size:,} readings have no single solution, and give NaN. At "
        f"position {first_position(bad)}, y0 is {readings[bad][0]:g}, but {cause}.",
        JaxcalWarning,
    )
