"""Whether a fit leaves so much unexplained that another start might do better."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import DTypeLike

from jaxcal.fitting.whitening import Whitener
from jaxcal.numerics.namespace import AnyArray, PyTree

_FEWEST = 5  # points along an axis, from which its roughness says something
_NEGLIGIBLE = 1e3  # roundings of the data


def relative_rounding(dtype: DTypeLike, measured: AnyArray) -> AnyArray:
    """The largest relative change in a model's output that may be only its rounding."""
    least = _NEGLIGIBLE * float(jnp.finfo(dtype).eps)
    return least if measured is None else jnp.maximum(least, measured)


def exceeds_scatter(sigma: Array, x: PyTree, y: Array, white: Whitener) -> Array:
    """Whether the noise level `sigma` clearly exceeds the scatter of neighbouring observations.

    Second differences estimate that scatter without the model (Gasser, Sroka and
    Jennen-Steinmetz, 1986). Where neighbours cannot be told, the answer is yes.
    """
    if white.lower is not None or max(y.shape, default=0) < _FEWEST:
        return jnp.bool_(True)
    variances = jnp.ones(y.size, sigma.dtype) / (1 if white.weights is None else white.weights**2)
    if white.used is not None:
        variances = jnp.where(white.used, variances, jnp.nan)
    variances = variances.reshape(y.shape) * (1 + jnp.iscomplexobj(y))

    def scatter_along(axis: int) -> Array:
        v = jnp.moveaxis(variances, axis, 0)
        second = jnp.diff(jnp.moveaxis(y, axis, 0), 2, axis=0)
        return jnp.nanmean(jnp.abs(second) ** 2 / (v[:-2] + 4 * v[1:-1] + v[2:]))

    axes = [axis for axis, size in enumerate(y.shape) if size >= _FEWEST]
    scatter = jnp.nanmin(jnp.stack([scatter_along(axis) for axis in axes]))
    # Under pure noise, the logarithm of the ratio has a standard deviation near 1.4 / √n.
    within = sigma**2 <= scatter * math.exp(4.5 / math.sqrt(y.size))
    return ~(within & _is_ordered(x))


def _is_ordered(x: PyTree) -> Array:
    """Whether some input rises or falls steadily along one of its axes."""
    steps = [
        jnp.moveaxis(jnp.diff(leaf, axis=axis), axis, 0)
        for leaf in jax.tree.leaves(x)
        if leaf.dtype.kind == "f"
        for axis, size in enumerate(leaf.shape)
        if size >= _FEWEST
    ]
    ordered = jnp.bool_(not steps)
    for step in steps:
        ordered |= jnp.any(jnp.any(step > 0, axis=0) != jnp.any(step < 0, axis=0))
    return ordered
