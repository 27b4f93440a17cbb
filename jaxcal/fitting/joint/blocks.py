"""The algebra of a curvature that has a block for each data set, and rows that all share."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.fitting.objective import curvature_from
from jaxcal.fitting.pool import Pool
from jaxcal.numerics.curvature import Curvature, Root, combined, cross
from jaxcal.numerics.namespace import AnyArray
from jaxcal.solve.local import Accuracy


def projected(columns: Array, own: Array, held: Array, accuracy: Accuracy) -> Array:
    """`columns`, less what the `own` columns can mimic, but for those that are `held`."""
    if not len(own):
        return columns
    free = jnp.where(held[:, None], 0, own)
    # Each held parameter gets an observation of its own, which keeps it apart.
    padded = jnp.concatenate([free, jnp.diag(held).astype(free.dtype)], axis=1)
    root = curvature_from(padded, accuracy).root
    orthonormal = combined(root.factor.T, free)
    return columns - combined(cross(columns, orthonormal), orthonormal)


def after_projection(accuracy: Accuracy, dtype: np.dtype) -> Accuracy:
    """A projection leaves about half of the digits by which to judge rank."""
    least = float(jnp.finfo(dtype).eps) ** 0.5
    return accuracy._replace(cutoff=jnp.maximum(accuracy.cutoff, least))


def unless_confounded(
    columns: Array, sizes: Array, cutoff: AnyArray, frozen: AnyArray = False
) -> Array:
    """With zeros where a projection has left only rounding of a column's squared norm, `sizes`."""
    is_rounding = jnp.sum(columns**2, axis=1) < cutoff**2 * sizes
    return jnp.where((is_rounding | frozen)[:, None], 0, columns)


def joint_curvature(columns: Array, pool: Pool, accuracy: Accuracy) -> Curvature:
    """The joint curvature as one data set sees it, with a root of its block of the inverse.

    That root is `[[S, 0], [−C S, B]]`, for `B` the root of the set's own block, `C` the regression of
    its shared columns on its own, and `S` the root of all sets' Schur complements summed.
    """
    shared = np.asarray(pool.shared)
    own_columns, residual = columns[~shared], columns[shared]
    basis = jnp.zeros(2 * shared.shape, columns.dtype)
    determined = jnp.ones(shared.shape, bool)
    coefficients = jnp.zeros((len(own_columns), len(residual)), columns.dtype)
    ill = jnp.bool_(False)
    if len(own_columns):
        own = curvature_from(own_columns, accuracy)
        half = own.root.factor
        coefficients = half @ (half.T @ own_columns @ residual.T)
        residual = residual - coefficients.T @ own_columns
        basis = basis.at[np.ix_(~shared, ~shared)].set(own.root.basis)
        determined = determined.at[~shared].set(own.root.determined)
        ill = own.ill

    # Nothing in `common` may depend on the data set, or it would be worked out for each.
    accuracy = after_projection(accuracy, columns.dtype)
    common_sizes = pool.total(jnp.sum(columns[shared] ** 2, axis=1))
    every = unless_confounded(pool.gathered(residual), common_sizes, accuracy.cutoff)
    common = curvature_from(every, accuracy, jnp.sqrt(common_sizes))

    basis = basis.at[np.ix_(shared, shared)].set(common.root.basis)
    basis = basis.at[np.ix_(~shared, shared)].set(-coefficients @ common.root.basis)
    root = Root(basis, determined.at[shared].set(common.root.determined))
    sizes = pool.joined_vector(jnp.sum(columns**2, axis=1))
    scale = jnp.sqrt(jnp.where(sizes > 0, sizes, 1))
    return common._replace(scale=scale, ill=ill | common.ill, root=root)
