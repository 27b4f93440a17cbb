"""Many data sets for one model: the rows of `ys`, read a chunk at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxcal.problem.arrays import as_array, as_tree, check_indexes, is_pandas
from jaxcal.problem.bounds import constrain
from jaxcal.problem.fitting import FitOptions, check_count, check_output
from jaxcal.problem.least_squares import LeastSquares
from jaxcal.problem.model import bind
from jaxcal.problem.noise import read_noise
from jaxcal.problem.observations import missing_inputs
from jaxcal.problem.parameters import read_start


@dataclasses.dataclass(frozen=True)
class Rows:
    """`problem` with each row's own parts swapped in by `with_row(problem, rows(indices))`."""

    problem: LeastSquares
    ys: Any  # as the user holds it, which may be on disk
    own: dict[str, Any]  # "x", "start" and "noise", where they differ between the rows
    lost: np.ndarray | None  # elements whose shared inputs are missing
    nan_policy: str

    def __call__(self, indices: np.ndarray) -> dict[str, Any]:
        given = self.ys[indices]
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
            faulty = ~np.isfinite(y) & ~np.ma.getmaskarray(given)
            y[faulty.reshape(len(y), -1).any(axis=1)] = np.nan
        if self.lost is not None:
            y[:, self.lost] = np.nan
        if "x" in row:
            row["x"] = self._omit_inputs(row["x"], y)
        return {**row, "y": y}

    def _omit_inputs(self, x: Any, y: np.ndarray) -> Any:
        leaves, structure = jax.tree.flatten(x)
        reads = self.problem.model.traits.reads
        gappy = np.zeros(len(y), bool)
        for leaf, read in zip(leaves, reads, strict=True):
            gappy |= read & ~np.isfinite(leaf).reshape(len(y), -1).all(axis=1)
        for i in np.flatnonzero(gappy):
            parts = [leaf[i] for leaf in leaves]
            if self.nan_policy == "raise" or not all(np.isfinite(part).any() for part in parts):
                y[i] = np.nan
                continue
            filled, lost = missing_inputs(parts, parts, reads, y.shape[1:], "omit")
            y[i][lost] = np.nan
            for leaf, part in zip(leaves, filled, strict=True):
                leaf[i] = part
        return structure.unflatten(leaves)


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
    noise, labels = read_noise(first, None, options.dtype, *options[:4], per_fit=own_noise)
    parts = {"x": inputs, "start": vector, "noise": noise.values}
    own = {}
    for name in sorted(per_fit):
        field = name if name in parts else "noise"
        own[field] = parts[field]
        for leaf in jax.tree.leaves(parts[field]):
            if leaf.shape[:1] != (len(ys),):
                raise ValueError(
                    f"{name} is in per_fit, so it needs the {len(ys):,} fits on its first axis, but "
                    f"it has shape {leaf.shape}."
                )
        parts[field] = jax.tree.map(lambda leaf: np.array(leaf[0]), parts[field])
    model = bind(function, parameters, parts["x"], parts["start"], options.dtype)
    check_output(model, first.shape, first.dtype.kind == "c")
    lost = None
    if "x" not in own:
        parts["x"], lost = missing_inputs(
            inputs, x, model.traits.reads, first.shape, options.nan_policy
        )
    noise = dataclasses.replace(noise, values=parts["noise"])
    problem = LeastSquares(
        model, parts["x"], first, noise, parts["start"], box, omit=False, detailed=False
    )
    if not own_noise:
        check_count(problem)
    omit = options.nan_policy == "omit" or lost is not None or np.ma.isMaskedArray(ys)
    return Rows(dataclasses.replace(problem, omit=omit), ys, own, lost, options.nan_policy), labels
