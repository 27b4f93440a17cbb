"""Refusing labelled arguments that would be paired by position against their labels."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from jaxcal.core.frames import column_names, is_pandas, is_xarray
from jaxcal.core.units import check_same_unit, noted_unit

_BY_POSITION = "or pass .to_numpy() to pair them by position."


class _Axis(NamedTuple):
    dimension: Hashable  # its name in xarray, or None
    labels: Any  # an array or a pandas index, or None


def check_row_labels(**arguments: Any) -> None:
    """Refuse pandas indexes, and xarray coordinates or orders of dimensions, that disagree."""
    parts = [(name, part) for name, value in arguments.items() for part in _labelled_parts(value)]
    if len(parts) > 1:
        _check_rows(parts)
        _check_coordinates([(name, part) for name, part in parts if is_xarray(part)])


def check_alignment(y: ArrayLike, **arguments: Any) -> None:
    """Refuse arguments whose labels say that they broadcast to `y` along the wrong axis or order."""
    for name, argument in arguments.items():
        own = _axes(argument, name)
        if not own:
            continue
        if len(own) == 2 and _is_permuted(own[0].labels, own[1].labels) and np.ndim(y) == 1:
            raise ValueError(
                f"The matrix {name} lists its rows and its columns in different orders. Reorder it, "
                + _BY_POSITION
            )
        if name != "weights":
            check_same_unit(noted_unit(y), "y", argument, name)
        axes = _axes(y, "y")
        _check_columns(axes, own, name)
        # A vector with the shape of a column of y is taken as that column.
        if len(axes) > len(own) and np.size(argument) < np.size(y):
            _check_trailing(axes, own, name)


def check_batch(ys: Any, shared: Mapping[str, Any], per_fit: Mapping[str, Any]) -> None:
    """The same checks for `fit_many`, where the first axis of `ys` and of `per_fit` counts the fits."""
    if isinstance(ys, list | tuple):
        check_row_labels(ys=ys, **shared)
        for name, argument in per_fit.items():
            if isinstance(argument, list) and len(argument) == len(ys):
                for row, own in zip(ys, argument, strict=True):
                    check_row_labels(ys=row, **{name: own})
        return
    # The parts of a list are single fits, whose first axis is not that of ys.
    stacked = {name: part for name, part in per_fit.items() if not isinstance(part, list)}
    check_row_labels(ys=ys, **stacked)
    check_row_labels(**shared)
    check_same_unit(noted_unit(ys), "ys", {**shared, **per_fit}.get("sigma"), "sigma")
    axes = _axes(ys, "ys")
    if len(axes) < 2:
        return
    for name, argument in {**shared, **per_fit}.items():
        for part in _labelled_parts(argument):
            own = _axes(part, name)
            if is_xarray(ys) and is_xarray(part):
                _check_coordinates([("ys", ys), (name, part)])
                _check_fits_axis(ys.dims, part.dims, name, name in stacked)
            _check_columns(axes, own[1:] if name in stacked else own, name)
        if name in shared and name != "x" and np.size(argument) < np.prod(np.shape(ys)[1:]):
            _check_trailing(axes[1:], _axes(argument, name), name)
        if (names := column_names(argument, name)) is not None and name != "start":
            _check_columns(axes, [_Axis(None, names)], name)


def _labelled_parts(argument: object) -> Iterator[Any]:
    for part in jax.tree.leaves(argument, is_leaf=_is_list_of_numbers):
        if isinstance(part, Mapping):
            yield from _labelled_parts(list(part.values()))
        elif is_pandas(part) or is_xarray(part):
            yield part


def _axes(value: Any, name: str) -> list[_Axis]:
    """Empty for a value that has no labels."""
    if callable(value) or isinstance(value, Mapping):
        return []
    if is_xarray(value):
        return [_Axis(dimension, value.indexes.get(dimension)) for dimension in value.dims]
    if is_pandas(value):
        return [_Axis(None, labels) for labels in value.axes]
    names = column_names(value, name)
    return [] if names is None else [_Axis(None, None), _Axis(None, names)]


def _check_rows(parts: list[tuple[str, Any]]) -> None:
    """Compare first axes. Where both parts are xarray's, the names of dimensions say more."""
    seen: dict[int, tuple[str, Any]] = {}
    for name, part in sorted(parts, key=lambda named: not is_pandas(named[1])):
        labels = _axes(part, name)[0].labels if part.ndim else None
        if labels is None:
            continue
        other, first = seen.setdefault(len(part), (name, part))
        if is_xarray(first) and (other == name or part.ndim > 1 or first.ndim > 1):
            continue
        index = _axes(first, other)[0].labels
        # Parts of one argument may be separate experiments, with labels of their own.
        must_agree = other != name and is_pandas(part)
        if not index.equals(labels) and (must_agree or _is_permuted(index, labels)):
            remedy = f"{name}.loc[{other}.index]" if is_pandas(first) else "xarray.align"
            raise ValueError(
                f"The indexes of {other} and {name} differ, or are in different orders, so their "
                f"rows do not match. Align them ({remedy}), " + _BY_POSITION
            )


def _check_coordinates(parts: list[tuple[str, Any]]) -> None:
    coordinates: dict[tuple[Hashable, int], tuple[str, Any]] = {}
    orders: dict[tuple[Hashable, Hashable], str] = {}
    for name, part in parts:
        for pair in itertools.combinations(part.squeeze().dims, 2):
            orders.setdefault(pair, name)
            if pair[::-1] in orders:
                raise ValueError(
                    f"{orders[pair[::-1]]} and {name} have the dimensions {pair[1]!r} and "
                    f"{pair[0]!r} in different orders. Use {name}.transpose(...), " + _BY_POSITION
                )
        for key, coordinate in part.coords.items():
            if coordinate.ndim != 1:
                continue
            labels = coordinate.variable
            other, first = coordinates.setdefault((key, len(labels)), (name, labels))
            differ = not labels.equals(first)
            if differ and (other != name or _is_permuted(first.data, labels.data)):
                raise ValueError(
                    f"The coordinates {key!r} of {other} and {name} differ, or are in different "
                    "orders, so their values do not match. Align them (xarray.align), "
                    + _BY_POSITION
                )


def _check_columns(axes: list[_Axis], own: list[_Axis], name: str) -> None:
    for column, axis in itertools.product(axes[1:], own):
        both_named = column.dimension is not None and axis.dimension is not None
        if not both_named and _is_permuted(column.labels, axis.labels):
            raise ValueError(
                f"{name} has the labels of the data's columns, but in a different order. Reorder it, "
                + _BY_POSITION
            )


def _check_trailing(axes: list[_Axis], own: list[_Axis], name: str) -> None:
    """NumPy pairs the last axes, whatever they are called."""
    for axis, paired in zip(own[::-1], axes[::-1], strict=False):
        if not _is_same(axis, paired) and any(_is_same(axis, other) for other in axes):
            raise ValueError(
                f"By its labels, {name} belongs to an earlier axis of the data, but it would be "
                "broadcast along the last. Give it the data's shape."
            )


def _check_fits_axis(
    data: tuple[Hashable, ...], own: tuple[Hashable, ...], name: str, per_fit: bool
) -> None:
    if per_fit and own and own[0] in data[1:]:
        raise ValueError(
            f"{name} is in per_fit, so its first dimension must be that of ys, {data[0]!r}, but it "
            f"is {own[0]!r}. Transpose whichever does not have the fits first."
        )
    if not per_fit and data[0] in own:
        raise ValueError(
            f"The first dimension of ys, {data[0]!r}, counts the fits, but {name} varies along it. "
            f"Transpose ys to put the fits first, or name {name} in per_fit."
        )


def _is_same(first: _Axis, second: _Axis) -> bool:
    if first.dimension is not None and second.dimension is not None:
        return first.dimension == second.dimension
    if first.labels is None or second.labels is None:
        return False
    return list(first.labels) == list(second.labels)


def _is_permuted(first: Any, second: Any) -> bool:
    if first is None or second is None or len(first) != len(second):
        return False
    first, second = list(first), list(second)
    return first != second and set(first) == set(second)


def _is_list_of_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], numbers.Number)
