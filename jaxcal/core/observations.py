"""Observed data: finding what is missing, and refusing or omitting it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcal.core.arrays import as_array, check_each, first_position, masked, squeezed
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace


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
    x: PyTree,
    given: Any,
    reads: Sequence[bool],
    shape: tuple[int, ...],
    nan_policy: str,
    name: str = "x",
) -> tuple[PyTree, np.ndarray | None]:
    """`x` with its gaps filled, and the elements of `y` that must be omitted for them."""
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
        own = on_y(gaps, shape)
        if own is None:
            raise ValueError(
                f"{label} has missing values, but its shape {gaps.shape} does not say which elements "
                f"of y {shape} they belong to. Remove them yourself."
            )
        leaves[i] = filled(leaf, gaps)
        lost = own if lost is None else lost | own
    return (x, None) if lost is None else (jax.tree.unflatten(structure, leaves), lost)


def lose_faulty_rows(x: PyTree, given: Any, reads: Sequence[bool]) -> None:
    """Fill with NaN each row of `x` that has a gap which the user has not masked, so that it fails."""
    for (path, leaf), is_read in zip(jax.tree.leaves_with_path(x), reads, strict=True):
        gaps = ~np.isfinite(leaf) & ~np.asarray(masked(_follow(given, path)))
        if is_read and gaps.any():
            leaf[any_in_row(gaps)] = np.nan


def any_in_row(flags: AnyArray) -> AnyArray:
    return flags.reshape(len(flags), -1).any(axis=1)


def complete_rows(y: np.ndarray) -> np.ndarray:
    return ~any_in_row(~np.isfinite(y))


def filled(array: AnyArray, gaps: AnyArray) -> AnyArray:
    """`array` with a neighbour in each gap: no NaN enters a derivative, and times stay in order."""
    xp = namespace(array)
    present = ~gaps.ravel()
    positions = xp.where(present, xp.arange(array.size), xp.argmax(present))
    return array.ravel()[xp.maximum.accumulate(positions)].reshape(array.shape)


def _follow(given: Any, path: Sequence[Any]) -> Any:
    for entry in path:
        key = getattr(entry, "key", getattr(entry, "idx", None))
        given = getattr(given, entry.name) if key is None else given[key]
    return given


def on_y(gaps: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """The elements of `y` that depend on missing inputs; None if its shape does not say."""
    xp = namespace(gaps)
    if squeezed(gaps.shape) == squeezed(shape):
        return gaps.reshape(shape)
    rank = len(shape)
    if not rank or not gaps.ndim:
        return None
    if gaps.shape[:rank] == shape:
        return gaps.reshape(*shape, -1).any(axis=-1)
    if gaps.shape[-rank:] == shape:
        return gaps.reshape(-1, *shape).any(axis=0)
    if len(gaps) == shape[0]:
        return xp.broadcast_to(any_in_row(gaps).reshape(-1, *[1] * (rank - 1)), shape)
    if gaps.shape == shape[-gaps.ndim :]:
        return xp.broadcast_to(gaps, shape)
    return None


def numbered(
    labels: np.ndarray, used: np.ndarray | None, name: str
) -> tuple[np.ndarray, tuple[Any, ...]]:
    """Each used observation's position among the distinct `labels`, and those, sorted."""
    used = np.ones(labels.shape, bool) if used is None else used
    try:
        distinct, positions = np.unique(labels[used], return_inverse=True)
        if (distinct != distinct).any():
            raise TypeError
    except TypeError:
        raise ValueError(f"{name} has missing or mixed labels. Use text or numbers.") from None
    numbers = np.zeros(labels.shape, np.int32)
    numbers[used] = positions
    return numbers, tuple(distinct.tolist())


def read_mask(mask: Any, name: str) -> np.ndarray:
    """Truth values, from those or from zeros and ones."""
    values = as_array(mask, name)
    rule = f"{name} must be true or false for each observation"
    check_each(values, (values != 0) & (values != 1), rule, " The limits themselves go in y.")
    return values == 1
