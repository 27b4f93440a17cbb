"""The curvature JᵀJ of a least-squares problem, and square roots of its inverse.

Cholesky on JᵀJ is quick but squares the condition number. It serves while that costs at most six
digits; beyond, the same quantities come from a QR factor of J and its singular values. With D the
columns' norms and J D⁻¹ = U S Vᵀ, the root is B = D⁻¹ V S⁻¹, so that B Bᵀ is the inverse of JᵀJ.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxcal.numerics import layout
from jaxcal.numerics.lanes import replace_if
from jaxcal.numerics.namespace import AnyArray, in_numpy, namespace

UNROLLED = 8  # up to this many parameters, written-out arithmetic beats library calls


class Root(NamedTuple):
    """`B Bᵀ` inverts a curvature, for `B` the determined columns of `basis`.

    The other columns span the null space of the curvature.
    """

    basis: Array
    determined: Array

    @property
    def factor(self) -> Array:
        """`B`, with zeros in place of the other columns."""
        return self.basis * self.determined

    def half_solve(self, vector: Array) -> Array:
        """`Bᵀ vector`."""
        return namespace(vector).where(self.determined, times(self.basis.T, vector), 0)


class Curvature(NamedTuple):
    gram: Array
    scale: Array  # the size of each column of J, positive
    ill: Array  # whether `gram` is too ill-conditioned to use
    triangle: Array | None  # R of J = QR, set where `ill`; None if that is left to another solve
    root: Root


def times(matrix: Array, vector: Array) -> Array:
    """A matrix-vector product that fuses with its neighbours when it is small."""
    if len(vector) > UNROLLED:
        return matrix @ vector
    return add_up(matrix * vector)


def combined(matrix: Array, rows: Array) -> Array:
    """`matrix @ rows`. XLA's matrix product is slow for a few long rows."""
    if len(rows) > UNROLLED:
        return matrix @ rows
    parts = [factors[:, None] * row for factors, row in zip(matrix.T, rows, strict=True)]
    return sum(parts[1:], parts[0])


def add_up(terms: Array) -> Array:
    """The sum over the last axis.

    A short one is written out for an accelerator, where a reduction would end a fusion. A CPU runs
    a reduction as fast, and compiles it sooner.
    """
    size = terms.shape[-1]
    if in_numpy(terms) or size > min(UNROLLED, layout.current().short_sum):
        return terms.sum(-1)
    parts = lax.split(terms, [1] * size, terms.ndim - 1)
    return sum(parts[1:], parts[0])[..., 0]


def sums(terms: Sequence[Array]) -> Sequence[Array]:
    """The sums of several vectors, in one pass over them."""
    zeros = [jnp.zeros((), term.dtype) for term in terms]
    return lax.reduce(list(terms), zeros, lambda a, b: list(map(lax.add, a, b)), (0,))


def sum_rows(array: Array) -> Array:
    """The sum over a long last axis. XLA's own is slow for a few rows."""
    rows = array.reshape(-1, array.shape[-1])
    if len(rows) > 2 * UNROLLED:
        return array.sum(axis=-1)
    return jnp.stack(sums(list(rows))).reshape(array.shape[:-1])


def cross(left: Array, right: Array) -> Array:
    """`left @ right.T`. XLA's matrix product is slow for a few long rows."""
    if len(left) * len(right) > 2 * UNROLLED:
        return left @ right.T
    return jnp.stack(sums([a * b for a in left for b in right])).reshape(len(left), len(right))


def products(columns: Array, residuals: Array) -> tuple[Array, Array, Array]:
    """JᵀJ, Jᵀr and rᵀr, from the columns of J as the rows of `columns`."""
    p = len(columns)
    if p > UNROLLED:
        return columns @ columns.T, columns @ residuals, residuals @ residuals
    return _summed_products(columns, residuals)


def _summed_products(columns: Array, residuals: Array) -> tuple[Array, Array, Array]:
    """As `products`, in one pass. Any further axes of `residuals` lead those of the results."""
    p = len(columns)
    rows = [*columns, residuals]
    pairs = [(i, j) for i in range(p + 1) for j in range(i + 1)]
    total = dict(zip(pairs, sums([rows[i] * rows[j] for i, j in pairs]), strict=True))
    gram = jnp.stack([total[max(i, j), min(i, j)] for i in range(p) for j in range(p)], axis=-1)
    gradient = jnp.stack([total[p, j] for j in range(p)], axis=-1)
    return gram.reshape(*residuals.shape[1:], p, p), gradient, total[p, p]


@custom_vmap
def short_products(columns: Array, residuals: Array) -> tuple[Array, Array, Array]:
    """As `products`. Under `vmap`, neighbouring lanes lie next to each other in memory.

    A GPU gives each short sum one thread, and is fast only if neighbours read adjacent numbers.
    """
    return products(*lax.optimization_barrier((columns, residuals)))


@short_products.def_vmap
def _with_lanes_last(
    lanes: int, batched: list[bool], *arrays: Array
) -> tuple[tuple[Array, ...], tuple[bool, ...]]:
    def lanes_last(array: Array, own: bool) -> Array:
        if not own:
            return jnp.broadcast_to(array[..., None], (*array.shape, lanes))
        # XLA may lay the axes of an array out in any order, but a vector has only one.
        array = jnp.moveaxis(array, 0, -1)
        return lax.optimization_barrier(array.ravel()).reshape(array.shape)

    return _summed_products(*map(lanes_last, arrays, batched)), (True, True, True)


def curvature_of(
    columns: Callable[[], Array] | None, gram: Array, cutoff: AnyArray, scale: Array | None = None
) -> Curvature:
    """Factor the curvature. Singular values below `cutoff`, after scaling, count as zero.

    Without `columns`, ill-conditioning is only reported.
    """
    xp = namespace(gram)
    p = len(gram)
    scale = xp.sqrt(diagonal(gram)) if scale is None else scale
    scale = xp.where(scale > 0, scale, 1)
    basis = inverse_root(gram)
    ill = _is_ill(basis, scale, cutoff)
    root = Root(basis, xp.ones(p, bool))
    if columns is None:
        return Curvature(gram, scale, ill, None, root)

    def from_qr() -> tuple[Array, Root]:
        tall = columns().T
        tall = xp.pad(tall, ((0, max(0, p - len(tall))), (0, 0)))
        triangle = xp.linalg.qr(xp.where(ill, tall, 0), mode="r")
        return triangle, _singular_root(triangle, scale, cutoff)

    triangle, root = replace_if(ill, from_qr, (xp.zeros_like(gram), root))
    return Curvature(gram, scale, ill, triangle, root)


def damped_root(curvature: Curvature, damping: Array, held: Array, cutoff: AnyArray) -> Root:
    """The root for `JᵀJ + diag(damping²)`, over the parameters that are not `held`."""
    xp = namespace(damping)
    free = ~held
    damping = xp.where(held, curvature.scale, damping)
    ridge = damping * xp.eye(len(held), dtype=damping.dtype)
    gram = xp.where(free & free[:, None], curvature.gram, 0) + ridge**2

    def from_qr() -> Root:
        stacked = xp.concatenate([xp.where(free, triangle, 0), ridge])
        return _singular_root(stacked, scale, cutoff)

    root = Root(inverse_root(gram), xp.ones_like(held))
    if curvature.triangle is not None:
        triangle = curvature.triangle
        scale = xp.hypot(curvature.scale, damping)
        root = replace_if(curvature.ill & _is_ill(root.basis, scale, cutoff), from_qr, root)
    return Root(xp.where(free[:, None], root.basis, 0), root.determined)


def with_rank(curvature: Curvature, rank: Array) -> Curvature:
    """`curvature`, if ill-conditioned, with all but its `rank` leading directions in its null space."""
    xp = namespace(curvature.gram)
    basis, determined = curvature.root
    dropped = curvature.ill & determined & (xp.arange(len(basis)) >= rank)
    lengths = xp.linalg.norm(basis * curvature.scale[:, None], axis=0)
    root = Root(xp.where(dropped, basis / lengths, basis), determined & ~dropped)
    return curvature._replace(root=root)


def diagonal(matrix: Array) -> Array:
    xp = namespace(matrix)
    return add_up(xp.where(xp.eye(len(matrix), dtype=bool), matrix, 0))


def inflation(basis: Array, scale: Array) -> Array:
    """The sum of the parameters' variance inflation factors, from a root of the inverse."""
    return add_up(add_up((basis * scale[:, None]) ** 2))


def _is_ill(basis: Array, scale: Array, cutoff: AnyArray) -> Array:
    """Whether a Cholesky factor has lost too many digits, by the variance inflation factors' sum."""
    xp = namespace(basis)
    limit = xp.minimum(1e6 if basis.dtype == xp.float64 else 1e3, 0.01 / cutoff**2)
    return ~(inflation(basis, scale) < limit) & xp.isfinite(add_up(scale))


def _singular_root(matrix: Array, scale: Array, cutoff: AnyArray) -> Root:
    xp = namespace(matrix)
    scaled = matrix / scale
    _, values, right = xp.linalg.svd(xp.where(xp.isfinite(scaled), scaled, 0), full_matrices=False)
    determined = values > cutoff * values[0]
    return Root(right.T / xp.where(determined, values, 1) / scale[:, None], determined)


def inverse_root(gram: Array) -> Array:
    """The inverse of the upper Cholesky factor; not finite unless `gram` is positive definite."""
    if in_numpy(gram):
        return _inverse_root_in_numpy(gram)
    if len(gram) > UNROLLED:
        return _inverse_root_by_library(gram)
    return _inverse_root_unrolled(gram)


def _inverse_root_in_numpy(gram: AnyArray) -> AnyArray:
    try:
        return np.linalg.inv(np.linalg.cholesky(gram).T)
    except np.linalg.LinAlgError:
        return np.full_like(gram, np.nan)


def _inverse_root_by_library(gram: Array) -> Array:
    lower = lax.linalg.cholesky(gram, symmetrize_input=False)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    return lax.linalg.triangular_solve(
        lower, identity, left_side=True, lower=True, transpose_a=True
    )


def _inverse_root_unrolled(gram: Array) -> Array:
    """With `gram = Uᵀ U`, the row operations of Cholesky's method turn `[gram, I]` into `[U, U⁻ᵀ]`."""
    p = len(gram)
    rows: list[Array] = []
    for k, row in enumerate(jnp.concatenate([gram, jnp.eye(p, dtype=gram.dtype)], axis=1)):
        remainder = row - sum(earlier[k] * earlier for earlier in rows)
        rows.append(remainder * lax.rsqrt(remainder[k]))
    return jnp.stack(rows, axis=1)[p:]
