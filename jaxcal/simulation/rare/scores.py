"""The inputs as functions of independent standard normal scores, `x = F⁻¹(Φ(z))`.

The tables of `draws/` end at a probability of 2⁻³³, and are coarse near it. These go on to 10⁻²³.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jaxcal.numerics.namespace import PyTree
from jaxcal.numerics.trees import Struct, static
from jaxcal.simulation.draws.host import Distribution
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.draws.laws import Constant, Law

_REACH = 10  # the greatest score in a table
_KNOTS = 128  # to each unit of score


class _Continuous(Struct):
    """Quantile functions, linear between evenly spaced scores."""

    values: np.ndarray  # (functions, knots)

    def __call__(self, scores: Array, function: Array) -> Array:
        place = (jnp.clip(scores, -_REACH, _REACH) + _REACH) * _KNOTS
        knot = jnp.minimum(place.astype(jnp.int32), self.values.shape[1] - 2)
        low = self.values[function, knot]
        high = self.values[function, knot + 1]
        return low + (place - knot) * (high - low)


class _Discrete(Struct):
    values: np.ndarray  # (functions, steps)
    ends: np.ndarray  # the score at which each value but the last gives way to the next

    def __call__(self, scores: Array, function: Array) -> Array:
        steps = jax.vmap(jnp.searchsorted, (0, 1), 1)(self.ends[function], scores)
        return self.values[function, steps]


class _Normal(Struct):
    def __call__(self, scores: Array, function: Array) -> Array:
        return scores


class NormalScores(Struct):
    """The leaves of `inputs`. Each law has a table that takes scores in place of uniforms."""

    each: tuple[Law | Constant, ...]
    structure: jax.tree_util.PyTreeDef = static()

    @property
    def dimensions(self) -> int:
        return sum(law.dimensions for law in self.each)

    @property
    def has_steps(self) -> bool:
        """Whether some input is discrete."""
        return any(isinstance(law, Law) and isinstance(law.table, _Discrete) for law in self.each)

    def __call__(self, scores: Array) -> PyTree:
        """The inputs for scores (draws, dimensions)."""
        ends = np.cumsum([law.dimensions for law in self.each])
        parts = jnp.split(scores, ends[:-1], axis=1)
        leaves = [law(part) for law, part in zip(self.each, parts, strict=True)]
        return jax.tree.unflatten(self.structure, leaves)


def normal_scores(inputs: Inputs) -> NormalScores | None:
    """None unless every input is a constant, or a distribution with a quantile function."""
    # A result from an early file has the host draw its laws, which does not matter here.
    laws = (inputs if inputs.allowed is None else dataclasses.replace(inputs, allowed=None)).laws
    if laws is None or not all(isinstance(law, Law | Constant) for law in laws.each):
        return None
    each = []
    for leaf, law in zip(jax.tree.leaves(inputs.tree), laws.each, strict=True):
        if isinstance(law, Law):
            # Far in the tails SciPy warns of rounding, and what is not finite is left out.
            with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                law = dataclasses.replace(law, table=_table(leaf, law))  # type: ignore[arg-type]
        each.append(law)
    return NormalScores(tuple(each), laws.structure)  # type: ignore[arg-type]


def _table(leaf: Distribution, law: Law) -> _Continuous | _Discrete | _Normal:
    """The law before its location and scale, with a row for each distinct shape."""
    family: Distribution = getattr(leaf, "dist", leaf)
    kinds = ("norm_gen", "multivariate_normal_frozen", "Normal", "StandardNormal")
    if type(family).__name__ in kinds and type(family).__module__.startswith("scipy.stats"):
        return _Normal()
    is_discrete = len(law.table.coefficients) == 1
    if not hasattr(family, "ppf"):  # one of SciPy's newer distributions
        if is_discrete:
            return _discrete(law, [leaf.pmf])
        values = _continuous(leaf.icdf, leaf.iccdf)
        return _Continuous((values[None] - law.loc) / law.scale)
    frozen = [family(*shapes) for shapes in _distinct_shapes(leaf, law)]
    if is_discrete:
        return _discrete(law, [own.pmf for own in frozen], getattr(family, "xk", None))
    return _Continuous(np.stack([_continuous(own.ppf, own.isf) for own in frozen]))


def _distinct_shapes(leaf: Distribution, law: Law) -> list[tuple[np.generic, ...]]:
    """The shape parameters of each of the law's functions."""
    family: Distribution = getattr(leaf, "dist", leaf)
    names = (family.shapes or "").replace(",", " ").split()
    given = dict(zip(names, getattr(leaf, "args", ()), strict=False)) | getattr(leaf, "kwds", {})
    shapes = [np.broadcast_to(given[name], law.loc.shape).ravel() for name in names]
    _, elements = np.unique(law.function, return_index=True)
    return [tuple(shape[element] for shape in shapes) for element in elements]


def _continuous(
    lower: Callable[[np.ndarray], np.ndarray], upper: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """The values at the knots, from the quantile functions of both tails.

    Where one gives out, or is rounded to the end of the support, its last good value is held.
    """
    tails = scipy.special.ndtr(-np.arange(_REACH * _KNOTS + 1) / _KNOTS)
    sides = []
    for quantile, sign in ((lower, -1), (upper, 1)):
        outwards = sign * np.asarray(quantile(tails), float)
        is_good = outwards < sign * quantile(np.array(0.0))
        is_good[0] = True
        sides.append(sign * np.maximum.accumulate(np.where(is_good, outwards, -np.inf)))
    return np.concatenate([sides[0][:0:-1], sides[1]])


def _discrete(
    law: Law, pmfs: list[Callable[[np.ndarray], np.ndarray]], support: np.ndarray | None = None
) -> _Discrete:
    """Without a `support`, the whole numbers to twice as far on each side as the draws reach."""
    if support is None:
        least, greatest = law.table.limits
        margin = int((greatest - least).max()) + 32
        values = least[:, None] + np.arange(-margin, 2 * margin)
    else:
        values = np.array([support], float)
    masses = np.stack([pmf(row) for pmf, row in zip(pmfs, values, strict=True)])
    below = np.cumsum(masses, axis=1)[:, :-1]
    above = np.cumsum(masses[:, ::-1], axis=1)[:, -2::-1]
    ends = np.where(below < above, scipy.special.ndtri(below), -scipy.special.ndtri(above))
    return _Discrete(values, ends)
