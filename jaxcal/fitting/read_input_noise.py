"""From `sigma_x` to the noise of each point's inputs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.arrays import as_array, as_tree, broadcasts, check_each, is_traced, squeezed
from jaxcal.core.model import Model
from jaxcal.fitting.adequacy import relative_rounding
from jaxcal.fitting.input_noise import InputNoise, Placement
from jaxcal.numerics.namespace import AnyArray, PyTree
from jaxcal.runtime.programs import run
from jaxcal.solve.local import generic_direction

Shape = tuple[int, ...]

_TRIES = 4  # halves of the points that are moved, while the others must stay


def read_input_noise(
    sigma_x: Any,
    model: Model,
    x: PyTree,
    start: AnyArray,
    shape: Shape,
    per_fit: bool,
    rounding: AnyArray,
) -> InputNoise:
    """In the user's own trace, the model cannot be tried here. Use `couples_points` there."""
    spreads = _for_each_array(sigma_x, model, x, per_fit)
    pairs = zip(jax.tree.leaves(x), spreads, strict=True)
    shapes = [None if own is None else leaf.shape for leaf, own in pairs]
    candidates = [InputNoise(spreads, *places) for places in _arrangements(shapes, shape)]
    if not candidates:
        shapes = [own for own in shapes if own is not None]
        raise ValueError(
            f"sigma_x applies to inputs of shapes {shapes}, which do not have a value for each point "
            f"of y, of shape {shape}. If x is a dict, give sigma_x as a dict of only its noisy parts."
        )
    if isinstance(start, jax.Array):
        return candidates[0]
    for candidate in candidates:
        first = jax.tree.map(lambda own: own[0], candidate) if per_fit else candidate
        if not run(couples_points, model.dtype, first, model, x, np.nan_to_num(start), rounding):
            return candidate
    raise ValueError(
        "sigma_x needs a model that treats each point alone, but in this one an input changes the "
        "output at other points too, as in a cumulative sum, a convolution or a mean of x. Compute "
        "such a quantity outside the model, or drop sigma_x."
    )


def couples_points(
    noise: InputNoise, model: Model, x: PyTree, start: Array, rounding: AnyArray = None
) -> Array:
    """Whether moving some points' inputs changes the output at others."""
    # Any zero in the start might hide the coupling.
    theta = model.free_part(start)
    vector = model.merged(start, jnp.where(theta == 0, 1e-3 * generic_direction(theta), theta))
    inputs, points = noise.shape_of_shifts(x)

    def output(shifts: Array) -> Array:
        values = model(noise.shifted(x, shifts), vector).ravel()
        return noise.of_y.by_point(jnp.broadcast_to(values, max(values.size, points)))

    random = np.random.default_rng(0)
    halves = random.random((_TRIES // 2, points)) < 0.5
    halves[0] = np.arange(points) % 2
    moved = np.concatenate([np.zeros((1, points), bool), halves, ~halves])
    sizes = random.uniform(0.05, 0.1, (inputs, points)).astype(start.dtype)
    outputs = jax.lax.map(output, jnp.asarray(moved)[:, None] * jnp.asarray(sizes))
    changes = jnp.nan_to_num(jnp.abs(outputs - outputs[0]), posinf=0)
    relative = relative_rounding(start.dtype, None if rounding is None else 10 * rounding)
    is_changed = changes > relative * jnp.abs(outputs[0]) + 1e-6 * changes.max()
    return jnp.any(~moved[:, None] & is_changed)


def _for_each_array(sigma_x: Any, model: Model, x: PyTree, per_fit: bool) -> tuple[AnyArray, ...]:
    """The noise of each array of `x`, or None for one that is exact or unused."""
    leaves = jax.tree.leaves_with_path(x)
    if isinstance(x, tuple | list) and isinstance(sigma_x, tuple | list) and len(sigma_x) == len(x):
        sigma_x = dict(enumerate(sigma_x))
    elif not is_traced(sigma_x):
        sigma_x = as_tree(sigma_x, "sigma_x")
    keys = [
        getattr(path[0], "key", getattr(path[0], "idx", None)) if path else None
        for path, _ in leaves
    ]
    if isinstance(sigma_x, Mapping):
        for name in sigma_x.keys() - set(keys):
            raise ValueError(f"sigma_x names {name!r}, which is not a part of x.")
        given = [sigma_x.get(key) for key in keys]
    else:
        given = [sigma_x] * len(leaves)
    spreads = []
    for (path, leaf), own, is_read in zip(leaves, given, model.traits.reads, strict=True):
        is_noisy = own is not None and is_read and leaf.dtype.kind == "f"
        name = "sigma_x" + jax.tree_util.keystr(path)
        spreads.append(_checked(own, name, leaf.shape, per_fit) if is_noisy else None)
    return tuple(spreads)


def _checked(spread: Any, name: str, shape: Shape, per_fit: bool) -> AnyArray:
    if not isinstance(spread, jax.core.Tracer):
        spread = as_array(spread, name)
        is_valid = np.isfinite(spread) & (spread >= 0)
        check_each(spread, ~is_valid, f"{name} must be finite and not negative")
    fits, own = spread.shape[:per_fit], spread.shape[per_fit:]
    if squeezed(own) == squeezed(shape):
        return spread.reshape(fits + shape)
    if broadcasts(own, shape):
        return spread
    if len(shape) == 2 and own == shape[:1]:  # one for each row of stacked inputs
        return spread[..., None]
    raise ValueError(
        f"{name} has shape {own}, which does not match x of shape {shape}. Give one value, or one "
        "for each input."
    )


def _arrangements(
    of_x: list[Shape | None], of_y: Shape
) -> Iterator[tuple[tuple[Placement | None, ...], Placement]]:
    """Each way in which the noisy arrays and `y` could be divided into the same points."""
    of_y = squeezed(of_y)
    for points, y_leads in dict.fromkeys([(of_y, True), (of_y[:1], True), (of_y[-1:], False)]):
        for prefer_leading in (False, True):
            places = tuple(_placement(shape, points, prefer_leading) for shape in of_x)
            if any(places) and places.count(None) == of_x.count(None):
                yield places, Placement(math.prod(points), y_leads)


def _placement(shape: Shape | None, points: Shape, prefer_leading: bool) -> Placement | None:
    if shape is None:
        return None
    shape = squeezed(shape)
    leads = shape[: len(points)] == points
    trails = shape[len(shape) - len(points) :] == points
    if not (leads or trails):
        return None
    return Placement(math.prod(points), leads and (prefer_leading or not trails))
