"""Many data sets for one model: the rows of `ys`, read a chunk at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcal.core.arrays import (
    as_array,
    as_tree,
    check_columns,
    check_indexes,
    has_mask,
    is_pandas,
)
from jaxcal.core.bounds import constrain
from jaxcal.core.observations import filled, missing_inputs, on_y, unmasked_gaps
from jaxcal.core.parameters import read_start
from jaxcal.fitting.build import FitOptions, check_count, check_output
from jaxcal.fitting.noise import read_noise
from jaxcal.fitting.problem import LeastSquares
from jaxcal.runtime.binding import bind


@dataclasses.dataclass(frozen=True)
class Rows:
    """`problem` with each row's own parts swapped in by `with_row(problem, rows(indices))`."""

    problem: LeastSquares
    ys: Any  # as the user holds it, which may be on disk
    own: dict[str, Any]  # "x", "start" and "noise", where they differ between the rows
    lost: np.ndarray | None  # elements whose shared inputs are missing
    nan_policy: str

    def __call__(self, indices: np.ndarray) -> dict[str, Any]:
        return self.read(indices)[0]

    def read(self, indices: np.ndarray) -> tuple[dict[str, Any], np.ndarray | None]:
        """The rows' own parts, and the elements of each whose inputs are missing, if any are."""
        # Data that need no mending are passed on without a copy, where the rows are adjacent.
        untouched = not self.problem.omit and "x" not in self.own
        adjacent = untouched and (np.diff(indices) == 1).all()
        given = self.ys[slice(indices[0], indices[-1] + 1) if adjacent else indices]
        y = (
            given
            if given.dtype == np.float64 and type(given) is np.ndarray
            else as_array(given, "ys", allow_complex=True)
        )
        row = jax.tree.map(lambda leaf: np.asarray(leaf[indices]), self.own)
        if "noise" in row:
            row["noise"] = row["noise"].astype(float, copy=False)
        # The rows may be gappy by a mask while NaN is still a fault: such a row loses all its data.
        if self.problem.omit and self.nan_policy == "raise":
            y[_any_in_row(~np.isfinite(y) & ~np.ma.getmaskarray(given))] = np.nan
        lost = None if self.lost is None else np.broadcast_to(self.lost, y.shape)
        if "x" in row:
            row["x"], lost = self._omit_inputs(row["x"], y.shape)
        if lost is not None:
            y[lost] = np.nan
        return {**row, "y": y}, lost

    def _omit_inputs(self, x: Any, shape: tuple[int, ...]) -> tuple[Any, np.ndarray | None]:
        lost = None
        for leaf, read in zip(jax.tree.leaves(x), self.problem.model.traits.reads, strict=True):
            gaps = read & ~np.isfinite(leaf)
            for i in np.flatnonzero(_any_in_row(gaps)):
                lost = np.zeros(shape, bool) if lost is None else lost
                own = on_y(gaps[i], shape[1:])
                lost[i] |= True if own is None else own
                leaf[i] = filled(leaf[i], gaps[i])
        return x, lost


def with_row(problem: LeastSquares, row: dict[str, Any]) -> LeastSquares:
    if "noise" in row:
        row = {**row, "noise": dataclasses.replace(problem.noise, values=row["noise"])}
    return dataclasses.replace(problem, **row)


def build_rows(
    function: Callable[..., Any], x: Any, ys: Any, start: Any, per_fit: Any, options: FitOptions
) -> tuple[Rows, tuple[Any, ...]]:
    """The rows, and the labels of the noise groups."""
    per_fit = {per_fit} if isinstance(per_fit, str) else set(per_fit)
    given = {"x": x, "start": start, "sigma": options.sigma, "weights": options.weights}
    for name in per_fit:
        if given.get(name) is None or callable(given[name]):
            raise ValueError(
                f"per_fit names {name!r}. It takes x, start, sigma and weights, where those are given "
                "as arrays."
            )
    check_indexes(ys=ys, **{name: given[name] for name in per_fit if is_pandas(given[name])})
    check_indexes(
        **{name: given[name] for name in ("x", "sigma", "weights") if name not in per_fit}
    )
    if is_pandas(ys) and ys.ndim == 2:
        check_columns(ys, **{name: given[name] for name in ("x", "sigma", "weights")})
    if has_mask(ys):
        ys = np.ma.asarray(ys)
    if not isinstance(ys, np.ndarray) or ys.dtype.kind not in "fiuc":
        ys = as_array(ys, "ys", allow_complex=True)
    if ys.ndim < 2 or not ys.size:
        raise ValueError(
            f"ys has shape {ys.shape}, but needs one data set in each row. For a single one, use fit."
        )
    first = np.zeros(ys.shape[1:], complex if ys.dtype.kind == "c" else float)
    inputs = as_tree(x, "x")
    parameters, vector = read_start(start, function, batched="start" in per_fit)
    parameters, box = constrain(parameters, vector, options.bounds, options.fixed)
    own_noise = bool(per_fit & {"sigma", "weights"})
    own = {}

    def first_of(name: str, field: str, value: Any) -> Any:
        """`value` for the first fit. If each has its own, they are kept under `field`."""
        if name not in per_fit:
            return value
        for leaf in jax.tree.leaves(value):
            if leaf.shape[:1] != (len(ys),):
                raise ValueError(
                    f"{name} is in per_fit, so it needs the {len(ys):,} fits on its first axis, but "
                    f"it has shape {leaf.shape}."
                )
        own[field] = value
        return jax.tree.map(lambda leaf: np.array(leaf[0]), value)

    inputs, vector = first_of("x", "x", inputs), first_of("start", "start", vector)
    model = bind(function, parameters, inputs, vector, options.dtype)
    check_output(model, first.shape, first.dtype.kind == "c")
    lost, reads = None, model.traits.reads
    if "x" not in own:
        inputs, lost = missing_inputs(inputs, x, reads, first.shape, options.nan_policy)
    elif options.nan_policy == "raise":
        _spoil_rows(own["x"], x, reads)
    model = model.measured(inputs, vector, box)
    present = None if lost is None else ~lost
    noise, labels = read_noise(first, present, options.dtype, *options[:4], per_fit=own_noise)
    values = first_of("sigma" if noise.form.known else "weights", "noise", noise.values)
    noise = dataclasses.replace(noise, values=values)
    problem = LeastSquares(model, inputs, first, noise, vector, box, omit=False, detailed=False)
    if not own_noise:
        check_count(problem)
    omit = options.nan_policy == "omit" or lost is not None or has_mask(ys)
    omit = omit or ("x" in own and any(map(has_mask, jax.tree.leaves(x))))
    return Rows(dataclasses.replace(problem, omit=omit), ys, own, lost, options.nan_policy), labels


def _spoil_rows(inputs: Any, given: Any, reads: tuple[bool, ...]) -> None:
    """Where a fit's own inputs have a gap that is not masked, make them all missing, so it fails."""
    leaves = jax.tree.leaves(inputs)
    for leaf, gaps, read in zip(leaves, unmasked_gaps(inputs, given), reads, strict=True):
        if read and gaps.any():
            leaf[_any_in_row(gaps)] = np.nan


def _any_in_row(flags: np.ndarray) -> Any:
    return flags.reshape(len(flags), -1).any(axis=1)
