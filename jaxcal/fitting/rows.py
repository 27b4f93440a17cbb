"""Many data sets for one model: the rows of `ys`, read a chunk at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxcal.core.arrays import as_array, as_tree, has_mask, masked, on_device, squeezed, with_mask
from jaxcal.core.bounds import constrain
from jaxcal.core.labels import check_batch
from jaxcal.core.new_inputs import input_labels
from jaxcal.core.observations import any_in_row, filled, lose_faulty_rows, missing_inputs, on_y
from jaxcal.core.parameters import Names, read_start
from jaxcal.core.units import check_unitless
from jaxcal.fitting.build import build_problem, check_output
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.read_family import Data
from jaxcal.numerics import trees
from jaxcal.numerics.namespace import PyTree, namespace
from jaxcal.runtime.binding import bind
from jaxcal.runtime.columns import Span
from jaxcal.runtime.devices import with_automatic_axes
from jaxcal.runtime.indices import check_indices
from jaxcal.runtime.tracing import precision

_CHECKED_AT_ONCE = 2**20  # numbers in the model's largest array, over a chunk of fits
_LIKE_YS = ("left_censored", "right_censored", "clusters")


@dataclasses.dataclass(frozen=True)
class Rows:
    """`problem` with each row's own parts swapped in by `with_row(problem, rows(span))`."""

    problem: LeastSquares
    ys: Any  # as the user holds it, which may be on disk or on a device
    own: dict[str, Any]  # the arrays that differ between the rows, as `with_arrays` names them
    lost: np.ndarray | None  # elements whose shared inputs are missing
    nan_policy: str
    shape: tuple[int, ...]  # of the user's axes of fits, which are one axis here

    def __call__(self, span: Span) -> dict[str, Any]:
        return self.read(span)[0]

    def whole(self) -> dict[str, Any]:
        """Every row's own parts at once, on the host, in double precision."""
        rows = self(Span(0, len(self.ys), len(self.ys)))
        return jax.tree.map(lambda leaf: _widened(np.asarray(leaf), float), rows)

    def copied(self) -> Rows:
        """With arrays of its own, which the user cannot change."""
        ys = self.ys.copy() if np.ma.isMaskedArray(self.ys) else np.array(self.ys)
        return dataclasses.replace(self, ys=ys, own=jax.tree.map(np.array, self.own))

    def read(self, span: Span) -> tuple[dict[str, Any], np.ndarray | None]:
        """The rows' own parts, and the elements of each whose inputs are missing, if any are.

        Data that need no mending are passed on as they are, without a copy.
        """
        dtype = self.problem.model.dtype
        given, row = span.of((self.ys, self.own), dtype)
        y, row = _sendable(given), jax.tree.map(_sendable, row)
        lost = None if self.lost is None else np.broadcast_to(self.lost, y.shape)
        if "x" in row:
            row["x"], lost = self._omit_inputs(row["x"], y.shape)
        xp = namespace(y)
        with precision(dtype):
            # A mask may allow gaps while NaN is still a fault: such a row loses all its data.
            if self.problem.omit and self.nan_policy == "raise":
                faulty = any_in_row(~xp.isfinite(y) & ~np.asarray(masked(given)))
                y = xp.where(faulty.reshape(-1, *[1] * (y.ndim - 1)), np.nan, y)
            if lost is not None:
                y = xp.where(lost, np.nan, y)
        return {**row, "y": y}, lost

    def _omit_inputs(self, x: PyTree, shape: tuple[int, ...]) -> tuple[Any, np.ndarray | None]:
        lost, (leaves, structure) = None, jax.tree.flatten(x)
        for k, read in enumerate(self.problem.model.traits.reads):
            # Only inputs without gaps were left on a device.
            if not read or isinstance(leaves[k], jax.Array) or np.isfinite(leaves[k]).all():
                continue
            leaf = leaves[k] = leaves[k].copy()
            gaps = ~np.isfinite(leaf)
            lost = np.zeros(shape, bool) if lost is None else lost
            for i in np.flatnonzero(any_in_row(gaps)):
                own = on_y(gaps[i], shape[1:])
                lost[i] |= True if own is None else own
                leaf[i] = filled(leaf[i], gaps[i])
        return jax.tree.unflatten(structure, leaves), lost


def _sendable(rows: Any) -> Any:
    """`rows` in a type that JAX takes without loss. Narrow ones are widened on the device."""
    if isinstance(rows, jax.Array):
        return rows
    dtype = rows.dtype
    exact = dtype.char in "?efdFD" or (dtype.kind in "iu" and dtype.itemsize <= 4)
    if exact and dtype.isnative and not has_mask(rows):
        return np.asarray(rows)
    return as_array(rows, "ys", allow_complex=True)


def with_row(problem: LeastSquares, row: dict[str, Any]) -> LeastSquares:
    """The row may be in NumPy or JAX, and in any type that `_sendable` gives."""
    return problem.with_arrays(jax.tree.map(lambda leaf: _widened(leaf, problem.start.dtype), row))


def _widened(leaf: Any, real: Any) -> Any:
    if leaf.dtype == bool:
        return leaf
    return leaf.astype(np.promote_types(real, np.complex64) if leaf.dtype.kind == "c" else real)


def build_rows(
    function: Callable[..., Any],
    x: PyTree,
    ys: ArrayLike,
    start: PyTree,
    per_fit: Names,
    options: FitOptions,
    shared: Any = (),
) -> tuple[Rows, tuple[Hashable, ...]]:
    """The rows, and the labels of the noise groups. `shared` names parameters of a joint fit."""
    given = {"x": x, "start": start, "sigma_x": options.sigma_x, **options.of_observations}
    given = trees.map_in_order(with_automatic_axes, given)
    labelled, ys = ys, _read_ys(trees.map_in_order(with_automatic_axes, ys))
    per_fit = _read_per_fit(per_fit, given, list(options.of_family), ys.shape)
    lead = _leading_shape(function, given["x"], ys.shape, given["start"], per_fit, options.dtype)
    common = {name: part for name, part in given.items() if name not in per_fit | {"start"}}
    check_batch(labelled, common, {name: given[name] for name in per_fit if len(lead) == 1})
    ys = _flattened(ys, lead, "ys")
    given |= {name: _flattened(given[name], lead, name) for name in per_fit}
    x, start = given.pop("x"), given.pop("start")
    options = options.with_given(given)

    first = np.zeros(ys.shape[1:], complex if ys.dtype.kind == "c" else float)
    inputs = x if "x" in per_fit and _can_stay(x) else as_tree(x, "x")
    with precision("float64"):
        parameters, vector = read_start(start, function, batched="start" in per_fit)
    named = (*options.names, *shared)
    parameters, box = constrain(parameters, _extremes(vector), options.bounds, options.fixed, named)
    own = {name: part for name, part in (("x", inputs), ("start", vector)) if name in per_fit}
    firsts = _first_row(own, len(ys))
    inputs, vector = firsts.get("x", inputs), firsts.get("start", vector)
    model = bind(function, parameters, inputs, vector, options.dtype, wanted=first.shape)
    check_output(model, first.shape, first.dtype.kind == "c")
    lost, reads = None, model.traits.reads
    if "x" not in own:
        inputs, lost = missing_inputs(inputs, x, reads, first.shape, options.nan_policy)
    elif options.nan_policy == "raise" and own["x"] is not x:
        lose_faulty_rows(own["x"], x, reads)
    model = model.labelled(input_labels(x))

    present = None if lost is None else ~lost
    of_options = frozenset(per_fit - {"x", "start"})
    data = Data(first, present, options.dtype, of_options, is_observed=False, is_joint=bool(shared))
    problem, labels = build_problem(model, inputs, data, vector, box, options)
    arrays = problem.arrays()
    more = {name: arrays["noise" if name in ("sigma", "weights") else name] for name in of_options}
    firsts = _first_row(more, len(ys))
    for name in more.keys() & {"sigma", "weights"}:
        more["noise"], firsts["noise"] = more.pop(name), firsts.pop(name)
    omit = options.nan_policy == "omit" or lost is not None or has_mask(ys)
    omit = omit or ("x" in own and any(map(has_mask, jax.tree.leaves(x))))
    problem = dataclasses.replace(problem.with_arrays(firsts), omit=omit, detailed=False)
    rows = Rows(problem, ys, own | more, lost, options.nan_policy, lead)
    if model.traits.has_lookups:
        _check_indices(rows)
    return rows, labels


def _read_ys(ys: Any) -> Any:
    check_unitless(ys, "ys")
    if has_mask(ys):
        ys = with_mask(ys)
    if not (isinstance(ys, np.ndarray) or on_device(ys)) or ys.dtype.kind not in "fiuc":
        ys = as_array(ys, "ys", allow_complex=True)
    if ys.ndim < 2 or not ys.size:
        raise ValueError(
            f"ys has shape {ys.shape}, but needs one data set in each row. For a single one, use fit."
        )
    return ys


def _read_per_fit(
    per_fit: Any, given: dict[str, Any], of_family: list[str], shape: tuple[int, ...]
) -> set[str]:
    """With any mask, label or family's array that is shaped like `ys`: it can mean nothing else."""
    names = {per_fit} if isinstance(per_fit, str) else set(per_fit)
    if "family" in names and of_family:
        names = names - {"family"} | set(of_family)
    like_ys = [*_LIKE_YS, *of_family]
    for name in names:
        if name == "noise_groups" or given.get(name) is None or callable(given[name]):
            raise ValueError(
                f"per_fit names {name!r}. It takes x, start, sigma, weights, sigma_x, "
                f"{', '.join(like_ys)}, where those are given as arrays."
            )
    return names | {name for name in like_ys if name in given and np.shape(given[name]) == shape}


def _first_row(own: dict[str, Any], count: int) -> dict[str, Any]:
    for name, part in own.items():
        for leaf in jax.tree.leaves(part):
            if leaf.shape[:1] != (count,):
                raise ValueError(
                    f"{name} is in per_fit, so it needs the {count:,} fits on its first axis, but "
                    f"it has shape {leaf.shape}."
                )
    return {
        name: jax.tree.map(lambda leaf: as_tree(np.asarray(leaf[0]), "x"), Span(0, 1, 1).of(part))
        for name, part in own.items()
    }


def _check_indices(rows: Rows) -> None:
    problem, count = rows.problem, len(rows.ys)
    model, start = problem.model, np.nan_to_num(problem.start)
    if "x" not in rows.own:
        y = np.where(False if rows.lost is None else rows.lost, np.nan, np.zeros(problem.y.shape))
        kept = y if "noise" in rows.own else problem.family.weights.kept(y)
        return check_indices(model, problem.x, start, kept)
    size = min(count, max(1, _CHECKED_AT_ONCE // model.traits.width))
    for begin in range(0, count, size):
        own = rows(Span(begin, min(begin + size, count), size))
        chunk = with_row(problem, jax.tree.map(np.asarray, own))
        kept = chunk.family.weights.kept(chunk.y, per_fit="noise" in rows.own)
        check_indices(model, chunk.x, start, kept, first_row=begin)


def _can_stay(x: PyTree) -> bool:
    """Whether each fit's inputs are on a device, and have no gaps that the host would mend."""
    leaves = jax.tree.leaves(x)
    if not all(map(on_device, leaves)) or isinstance(x, list):  # a list of arrays spells one array
        return False
    with precision("float64"):
        return all(jnp.isfinite(leaf).all() for leaf in leaves)


def _extremes(starts: PyTree) -> np.ndarray:
    """All that bounds need of the starts: each parameter's least and greatest."""
    if not on_device(starts):
        return starts
    with precision("float64"):
        return np.array([jnp.nanmin(starts, axis=0), jnp.nanmax(starts, axis=0)], float)


def _leading_shape(
    function: Callable[..., Any],
    x: PyTree,
    shape: tuple[int, ...],
    start: PyTree,
    per_fit: set[str],
    dtype: str,
) -> tuple[int, ...]:
    """The axes of `ys` on which the fits lie: several, as for the pixels of an image stack, or one.

    They are the fewest after which the model's output follows, and else the first alone.
    """
    for count in range(1, len(shape) if len(shape) > 2 else 0):
        lead, rest = shape[:count], shape[count:]
        # A model that fails under every count says why when the first is used.
        with contextlib.suppress(ValueError, TypeError, LookupError), precision("float64"):
            inputs = _first(x, lead, "x") if "x" in per_fit else as_tree(x, "x")
            own = _first(start, lead, "start") if "start" in per_fit else start
            parameters, vector = read_start(own, function)
            output = bind(function, parameters, inputs, vector, dtype, wanted=rest).traits.shape
            if output == () or squeezed(output) == squeezed(rest):
                return lead
    return shape[:1]


def _flattened(value: object, lead: tuple[int, ...], name: str) -> PyTree:
    """Each array of `value`, with the `lead` axes as one."""
    if len(lead) == 1:
        return value

    def flat(array: Any) -> Any:
        array = array if isinstance(array, np.ndarray) or on_device(array) else np.asarray(array)
        if array.shape[: len(lead)] != lead:
            raise ValueError(
                f"{name} is in per_fit, so it needs the fits' axes {lead} first, but it has shape "
                f"{array.shape}."
            )
        with precision("float64"):
            return array.reshape(math.prod(lead), *array.shape[len(lead) :])

    return trees.map_in_order(flat, value)


def _first(value: object, lead: tuple[int, ...], name: str) -> PyTree:
    firsts = trees.map_in_order(
        lambda array: np.asarray(array[(0,) * len(lead)]), as_tree(value, name)
    )
    return as_tree(firsts, name)
