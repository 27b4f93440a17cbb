"""Observed data: finding what is missing, and refusing or omitting it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcal.problem.arrays import first_position, masked, squeezed


def missing_values(array: np.ndarray, given: Any, name: str, nan_policy: str) -> np.ndarray | None:
    """Where `array` is to be omitted, if anywhere. `given` is what the user passed for it."""
    finite = np.isfinite(array)
    if finite.all():
        return None
    bad = ~finite & ~np.asarray(masked(given))
    if nan_policy == "raise" and bad.any():
        raise ValueError(
            f"{name} is not finite at position {first_position(np.atleast_1d(bad))} "
            f'({bad.sum()} in all). Remove those observations, or pass nan_policy="omit".'
        )
    return ~finite


def missing_inputs(
    x: Any,
    given: Any,
    reads: Sequence[bool],
    shape: tuple[int, ...],
    nan_policy: str,
    name: str = "x",
) -> tuple[Any, np.ndarray | None]:
    """`x` with its gaps filled, and the elements of `y` that they take with them.

    A gap is filled with a value from elsewhere in the array, so that no NaN enters a derivative.
    """
    leaves, structure = jax.tree.flatten(x)
    lost = None
    for i, leaf in enumerate(leaves):
        if not reads[i] or np.isfinite(leaf).all():
            continue
        path = jax.tree.leaves_with_path(x)[i][0]
        label = name + jax.tree_util.keystr(path)
        gaps = missing_values(leaf, _follow(given, path), label, nan_policy)
        assert gaps is not None
        if gaps.all():
            raise ValueError(f"{label} has no finite value.")
        leaves[i] = np.where(gaps, leaf[~gaps][0], leaf)
        lost = _on_y(gaps, shape, label) | (False if lost is None else lost)
    return (x, None) if lost is None else (structure.unflatten(leaves), lost)


def _follow(given: Any, path: Sequence[Any]) -> Any:
    for entry in path:
        key = getattr(entry, "key", getattr(entry, "idx", None))
        given = getattr(given, entry.name) if key is None else given[key]
    return given


def _on_y(gaps: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    if squeezed(gaps.shape) == squeezed(shape):
        return gaps.reshape(shape)
    rank = len(shape)
    if gaps.shape[:rank] == shape:
        return gaps.reshape(*shape, -1).any(axis=-1)
    if gaps.shape[-rank:] == shape:
        return gaps.reshape(-1, *shape).any(axis=0)
    if len(gaps) == shape[0]:
        rows = gaps.reshape(len(gaps), -1).any(axis=1)
        return np.broadcast_to(rows.reshape(-1, *[1] * (rank - 1)), shape)
    if gaps.shape == shape[-gaps.ndim :]:
        return np.broadcast_to(gaps, shape)
    raise ValueError(
        f"{name} has missing values, but its shape {gaps.shape} does not say which elements of y "
        f"{shape} they belong to. Remove them yourself."
    )
