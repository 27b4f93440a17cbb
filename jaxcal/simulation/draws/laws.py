"""SciPy's distributions as functions of uniforms, which the device can evaluate."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcal.numerics.namespace import PyTree
from jaxcal.numerics.trees import Struct, static
from jaxcal.simulation.draws import tables
from jaxcal.simulation.draws.host import Distribution
from jaxcal.simulation.draws.sources import INDEPENDENT, Source
from jaxcal.simulation.draws.sources.protocol import WORDS
from jaxcal.simulation.draws.tables import Table

_MOST_SHAPES = 256  # distinct values of an array of shape parameters, each of which is a table
_MOST_VALUES = 2**18  # of a discrete law
# SciPy searches for these families' quantiles, which takes from seconds to hours for a table.
_TOO_SLOW = frozenset({"ksone", "kstwo", "norminvgauss", "NormalInverseGaussian"})


class Law(Struct):
    """`loc + scale · quantile(u)` for each element. A matrix as `scale` mixes the elements."""

    table: Table
    function: np.ndarray  # for each element, which of the table's it takes
    loc: np.ndarray  # in the shape of one draw
    scale: np.ndarray

    @property
    def dimensions(self) -> int:
        return len(self.function)

    def __call__(self, words: Array) -> Array:
        standard = self.table(words, self.function)
        scaled = standard @ self.scale if self.scale.ndim == 2 else standard * self.scale
        return self.loc + scaled.reshape(len(words), *self.loc.shape)


class Constant(Struct):
    value: np.ndarray
    dimensions = 0

    def __call__(self, words: Array) -> Array:
        return jnp.full(len(words), self.value)


@dataclasses.dataclass(frozen=True)
class Keys:
    """The leaf of `inputs` that `keys` makes."""

    def __repr__(self) -> str:
        return "keys()"


def keys() -> Keys:
    """An input that is a new JAX random key in each draw, for a simulator that makes its own noise.

    It may be the whole of `inputs`, or one entry of a dict. A black box gets the key's two integers,
    which also seed `numpy.random.default_rng`.

    Examples:
        >>> import jax, jaxcal as jc
        >>> def simulator(key, scale):
        ...     return scale * jax.random.exponential(key, (3,)).max()
        >>> options = {"inputs": jc.keys(), "contrast": jc.contrasts.Mean()}
        >>> print(f"{jc.calibrate(simulator, [1.0, 4.0, 6.0], 1.0, **options).theta:.1f}")
        2.0
    """
    return Keys()


class KeyWords(Struct):
    """A key travels as its two words, and becomes a key again as the simulator is called."""

    dimensions = 2

    def __call__(self, words: Array) -> Array:
        return words


class Laws(Struct):
    """The leaves of `inputs`, with None for those that the host draws."""

    each: tuple[Law | Constant | KeyWords | None, ...]
    structure: jax.tree_util.PyTreeDef = static()

    def draw(
        self,
        stream: Array,
        numbers: Array,
        from_host: PyTree,
        source: Source = INDEPENDENT,
        shards: int = 1,
        first: int = 0,
    ) -> PyTree:
        """The draws with these numbers. Their uniforms take the dimensions from `first` on."""
        rest = iter(from_host or ())
        leaves = []
        for law in self.each:
            if law is None:
                leaves.append(next(rest))
                continue
            dimensions = np.arange(first, first + law.dimensions, dtype=np.uint32)
            own = INDEPENDENT if isinstance(law, KeyWords) else source
            leaves.append(law(own.words(stream, numbers, dimensions, shards)))
            first += law.dimensions
        return jax.tree.unflatten(self.structure, leaves)


def tabulate(law: Distribution) -> Law | None:
    """None unless SciPy draws `law`, and has a quantile function that a table can follow."""
    from scipy import stats  # slow to import, and a fit does not need it

    method = getattr(law, "rvs", None) or getattr(law, "sample", None)
    if not getattr(method, "__module__", "").startswith("scipy.stats"):
        return None  # whatever else the object has, its draws are the user's own code
    family = getattr(law, "dist", law)
    kind = type(law).__name__
    # Far in the tails SciPy may warn of rounding, which the table's own check judges.
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        if isinstance(family, stats.rv_continuous | stats.rv_discrete):
            return _of_family(family, getattr(law, "args", ()), getattr(law, "kwds", {}))
        if kind == "multivariate_normal_frozen":
            return _of_joint_normal(law.mean, law.cov)
        if kind in ("Normal", "StandardNormal"):
            return _of_family(stats.norm, (law.mu, law.sigma), {})
        if kind == "Uniform":
            return _of_family(stats.uniform, (law.a, law.b - law.a), {})
        return _of_random_variable(law, repr(law)) if hasattr(law, "icdf") else None


def _of_family(
    family: Distribution, args: tuple[ArrayLike, ...], keywords: dict[str, ArrayLike]
) -> Law | None:
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    given = {"loc": 0, "scale": 1, **dict(zip(names, args, strict=False)), **keywords}
    if given.keys() != set(names) or not _can_invert(family):
        return None
    *shapes, loc, scale = np.broadcast_arrays(*(np.asarray(given[name], float) for name in names))
    if not loc.size or not (np.isfinite(loc) & np.isfinite(scale) & (scale >= 0)).all():
        return None
    rows = np.reshape(shapes, (len(shapes), loc.size)).T
    distinct, function = np.unique(rows, axis=0, return_inverse=True)
    if len(distinct) > _MOST_SHAPES:
        return None
    named = _named(family)
    kinds = [np.asarray(given[name]).dtype for name in names[:-2]]
    each = []
    for row in distinct:
        # A user's own law may count on a shape that was given as a whole number being one.
        own = tuple(kind.type(value) for kind, value in zip(kinds, row, strict=True))
        table = _standard_table(family, own) if named is None else _cached_table(named, tuple(row))
        if table is None:
            return None
        each.append(table)
    return Law(tables.joined(each), function.ravel().astype(np.int32), loc.copy(), scale.flatten())


def _named(family: Distribution) -> Distribution | None:
    """The member of `scipy.stats` that `family` is a copy of, if any."""
    from scipy import stats

    known = getattr(stats, str(family.name), None)
    same = type(known) is type(family) and (known.a, known.b) == (family.a, family.b)  # type: ignore[union-attr]
    return known if same else None


def _can_invert(family: Distribution) -> bool:
    """A subclass defines a law by overriding `_ppf`, `_pmf` and so on. The defaults are slow."""
    from scipy import stats

    classes = type(family).__mro__
    discrete = isinstance(family, stats.rv_discrete)

    def depth(name: str) -> int:
        """How far up the family's classes the method is defined."""
        return next(i for i, kind in enumerate(classes) if name in vars(kind))

    base = classes.index(stats.rv_discrete if discrete else stats.rv_continuous)
    defined = min(depth("_pmf"), depth("_cdf")) if discrete else depth("_ppf")
    # Circular laws wrap their draws in `rvs`, and a subclass may change its parent's in `_rvs`.
    draws_follow = depth("rvs") >= base and depth("_rvs") >= defined
    # The one parameter of `poisson_binom` is a vector, and not an array of laws.
    return defined < base and draws_follow and family.name not in {*_TOO_SLOW, "poisson_binom"}


def _standard_table(family: Distribution, shapes: tuple[float, ...]) -> Table | None:
    if hasattr(family, "xk"):
        return tables.of_discrete(family.xk, family.pk)
    try:
        if hasattr(family, "pmf"):
            return _of_masses(lambda k: family.pmf(k, *shapes), family.ppf(0.5, *shapes))
        return tables.of_continuous(lambda u: family.ppf(u, *shapes))
    except Exception:  # the host draws it, and meets any error that matters
        return None


_cached_table = functools.lru_cache(maxsize=2 * _MOST_SHAPES)(_standard_table)


def _of_masses(pmf: Callable[[np.ndarray], np.ndarray], median: float) -> Table | None:
    """A law on whole numbers, from as many round its median as hold all of its probability."""
    reach = 32
    while math.isfinite(median) and 2 * reach <= _MOST_VALUES:
        values = median + np.arange(-reach, reach)
        masses = pmf(values)
        if abs(masses.sum() - 1) < tables.TOLERANCE and max(masses[[0, -1]]) < 1 / WORDS:
            return tables.of_discrete(values, masses)
        reach *= 4
    return None


@functools.lru_cache(maxsize=64)
def _of_random_variable(law: Distribution, description: str) -> Law | None:
    """One of SciPy's newer distributions, which have `icdf` and `sample`."""
    if np.ndim(law.support()[0]) or any(name in description for name in _TOO_SLOW):
        return None
    if type(law).__name__ == "CustomDistribution":  # from `make_distribution`
        try:
            law.icdf(0.5, method="formula")
        except NotImplementedError:
            return None
    if any(base.__name__ == "DiscreteDistribution" for base in type(law).__mro__):
        table = _of_masses(law.pmf, float(law.icdf(0.5)))
    else:
        table = tables.of_continuous(law.icdf)
    if table is None:
        return None
    return Law(table, np.zeros(1, np.int32), np.zeros(()), np.ones(1))


def _of_joint_normal(mean: np.ndarray, covariance: np.ndarray) -> Law | None:
    from scipy import stats

    # The symmetric root is unique, and that of the correlations does not depend on units.
    spread = np.sqrt(np.diag(covariance))
    unit = np.where(spread > 0, spread, 1)
    values, vectors = np.linalg.eigh(covariance / unit / unit[:, None])
    root = vectors * np.sqrt(np.where(values > 1e-14, values, 0)) @ vectors.T
    independent = _of_family(stats.norm, (mean.squeeze(),), {})
    return independent and dataclasses.replace(independent, scale=root * spread)
