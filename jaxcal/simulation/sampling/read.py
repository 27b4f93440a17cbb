"""From the user's observations, weights, masks and labels to checked arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxcal.core.arrays import as_array, as_tree, first_position, inexact, one_row
from jaxcal.core.labels import check_row_labels
from jaxcal.core.observations import (
    any_in_row,
    missing_inputs,
    missing_values,
    numbered,
    read_mask,
)
from jaxcal.core.options import CommonOptions
from jaxcal.inference.errors.clustered import Clustered
from jaxcal.inference.errors.read import read_errors
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.simulation.sampling.design import Sampling
from jaxcal.simulation.sampling.strata import choose_strata

MASKS = ("left_censored", "right_censored")
OF_OBSERVATIONS = ("weights", *MASKS, "clusters")


def read_sample(
    y: ArrayLike, conditions: PyTree, options: CommonOptions
) -> tuple[np.ndarray, PyTree, Sampling]:
    """Without the rows that are omitted or have no weight, and the options that change nothing."""
    nan_policy = options.nan_policy
    given = {name: getattr(options, name) for name in OF_OBSERVATIONS}
    check_row_labels(y=y, conditions=conditions, **given)
    data = _read_y(y)
    weights = read_weights(options.weights, len(data), nan_policy)
    kept = np.ones(len(data), bool) if weights is None else weights > 0
    data[~kept] = 0  # an observation without weight may be missing
    gaps = missing_values(data, y, "y", nan_policy)
    if gaps is not None:
        kept &= ~any_in_row(gaps)
    recorded = read_conditions(conditions, len(data))
    if recorded is not None:
        reads = [True] * len(jax.tree.leaves(recorded))
        _, lost = missing_inputs(recorded, conditions, reads, kept.shape, nan_policy, "conditions")
        if lost is not None:
            kept &= ~lost
    sampling = read_sampling(options, weights, data, kept)
    data, recorded = data[kept], trees.take(recorded, kept)
    return data, recorded, with_strata(sampling, data, recorded)


def read_traced_sampling(y: ArrayLike, options: CommonOptions) -> tuple[AnyArray, Sampling]:
    """As `read_sample`, where any part may be traced, so that no row can be dropped."""
    if not isinstance(y, jax.core.Tracer):
        given, y = y, _read_y(y)
        missing_values(y, given, "y", "raise")
    if isinstance(options.weights, jax.core.Tracer):
        weights = one_each(inexact(options.weights), len(y), "weights")
    else:
        weights = read_weights(options.weights, len(y), "raise")
    return y, Sampling(weights, *_read_masks(options, y.shape))


def first_sampling(options: CommonOptions, made: Mapping[str, AnyArray]) -> Sampling:
    """That of a study's first replication. No row is dropped, since all must have one shape."""
    generated = {name: made[name] for name in OF_OBSERVATIONS if made[name] is not None}
    options, shape = dataclasses.replace(options, **generated), made["y"].shape
    weights = read_weights(options.weights, shape[0], options.nan_policy)
    left, right = _read_masks(options, shape)
    clusters = _read_clusters(options, np.ones(shape[0], bool))
    used = True if weights is None else weights > 0
    return Sampling(weights, left, right, read_errors(options.errors, clusters, used))


def with_generated(sampling: Sampling, made: Mapping[str, AnyArray]) -> Sampling:
    """The first replication's `sampling`, with whatever another has made anew."""
    changes = {}
    if made["weights"] is not None:
        changes["weights"] = made["weights"].ravel()
    for side, name in zip(("left", "right"), MASKS, strict=True):
        if made[name] is not None:
            changes[side] = made[name].reshape(len(made["y"]), -1) != 0
    if made["clusters"] is not None:
        changes["errors"] = Clustered.of_labels(made["clusters"])
    return dataclasses.replace(sampling, **changes)


def read_conditions(conditions: PyTree, n: int) -> PyTree:
    check_row_labels(conditions=conditions)
    recorded = as_tree(conditions, "conditions")
    if recorded is None:
        return None
    if not isinstance(recorded, dict):
        raise TypeError(
            "conditions must be a dict (or DataFrame) of the inputs that were recorded."
        )
    one_row(recorded, n, "conditions")
    return recorded


def read_weights(given: ArrayLike | None, n: int, nan_policy: str) -> np.ndarray | None:
    """With zeros for any that are missing and to be omitted."""
    if given is None:
        return None
    weights = one_each(as_array(given, "weights"), n, "weights")
    gaps = missing_values(weights, given, "weights", nan_policy)
    if gaps is not None:
        weights[gaps.reshape(n, -1).any(axis=1)] = 0
    if (weights < 0).any():
        raise ValueError(
            f"weights is negative at position {first_position(weights < 0)}. A sampling weight says "
            "how many units an observation stands for: pass zero or more."
        )
    if not weights.any():
        raise ValueError("weights is zero for every observation. Give some a positive weight.")
    return weights / weights.max()


def read_sampling(
    options: CommonOptions, weights: np.ndarray | None, y: np.ndarray, kept: np.ndarray
) -> Sampling:
    """That of the `kept` rows."""
    if weights is not None:
        weights = weights[kept] if len(np.unique(weights[kept])) > 1 else None
    left, right = (_read_censored(getattr(options, name), name, y, kept) for name in MASKS)
    clusters = trees.take(_read_clusters(options, kept), kept)
    return Sampling(weights, left, right, read_errors(options.errors, clusters))


def with_strata(sampling: Sampling, y: np.ndarray, conditions: PyTree) -> Sampling:
    if not sampling.is_censored:
        return sampling
    strata = choose_strata(y.reshape(len(y), -1), sampling.left, sampling.right, conditions)
    return dataclasses.replace(sampling, strata=strata)


def one_each(values: AnyArray, n: int, name: str) -> AnyArray:
    if values.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} has shape {values.shape}, but needs one value for each of the {n} observations."
        )
    return values.reshape(n)


def _like_y(mask: AnyArray, shape: tuple[int, ...], name: str) -> AnyArray:
    """A mask as (n, d)."""
    n = shape[0]
    if mask.shape != shape and not (mask.shape[:1] == (n,) and mask.size == n == np.prod(shape)):
        raise ValueError(
            f"{name} has shape {mask.shape}, but y has shape {shape}. Pass true or false for each "
            "value of y, and not the positions of the censored ones."
        )
    return mask.reshape(n, -1)


def _read_y(y: ArrayLike) -> np.ndarray:
    data = as_array(y, "y")
    if data.ndim not in (1, 2) or not data.size:
        raise ValueError(f"y has shape {data.shape}, but must be (n,), or (n, d) for d outputs.")
    return data


def _read_clusters(options: CommonOptions, used: np.ndarray) -> np.ndarray | None:
    if options.clusters is None:
        return None
    labels = one_each(np.asarray(options.clusters), len(used), "clusters")
    return numbered(labels, used, "clusters")[0]


def _read_masks(options: CommonOptions, shape: tuple[int, ...]) -> list[AnyArray]:
    """The left and the right one, of all the rows. They may be traced."""
    masks = []
    for name in MASKS:
        mask = getattr(options, name)
        if mask is not None:
            mask = mask != 0 if isinstance(mask, jax.core.Tracer) else read_mask(mask, name)
            mask = _like_y(mask, shape, name)
        masks.append(mask)
    return masks


def _read_censored(
    given: ArrayLike | None, name: str, y: np.ndarray, kept: np.ndarray
) -> np.ndarray | None:
    if given is None:
        return None
    values = _like_y(as_array(given, name), y.shape, name)
    values[~kept] = 0
    mask = read_mask(values.reshape(y.shape), name).reshape(values.shape)[kept]
    return mask if mask.any() else None
