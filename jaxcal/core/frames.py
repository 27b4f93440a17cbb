"""Tables of named columns: any library's data frame, an xarray Dataset, or a structured array."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

if TYPE_CHECKING:
    from narwhals import DataFrame, Series

_NEVER_FRAMES = (np.ndarray, list, tuple, dict, float, type(None), numbers.Number, jax.Array)


def is_pandas(value: object) -> bool:
    return hasattr(type(value), "iloc") and hasattr(type(value), "axes")


def is_xarray(value: object) -> bool:
    """Whether `value` is a DataArray or a Dataset."""
    return hasattr(type(value), "coords") and hasattr(type(value), "sel")


def column_names(value: Any, name: str) -> list[Hashable] | None:
    """The names of all columns, or None if `value` is not a data frame."""
    if is_pandas(value):
        return list(value.columns) if value.ndim == 2 else None  # pandas alone allows duplicates
    frame = _as_frame(value, name)
    return None if frame is None else list(frame.columns)


def column_labels(value: Any, name: str) -> list[Hashable] | None:
    """The labels along the last axis of a frame, a pandas Series or a DataArray, if it has any."""
    if is_pandas(value):
        return list(value.axes[-1])
    if is_xarray(value):
        index = value.indexes.get(value.dims[-1]) if getattr(value, "ndim", 0) else None
        return None if index is None else list(index)
    return column_names(value, name)


def with_columns(value: Any, labels: list[Hashable], name: str) -> Any:
    """Just these of its `column_labels`, in this order."""
    if is_pandas(value):
        return value[labels]
    if is_xarray(value):
        return value.sel({value.dims[-1]: labels})
    return _as_frame(value, name).select(labels).to_native()  # type: ignore[union-attr, arg-type]


def numeric_columns(value: Any, name: str) -> dict[Hashable, Any] | None:
    """The columns that hold numbers, each in its own library's type. None if it is not a table."""
    if is_xarray(value) and isinstance(value, Mapping):
        keys = [*value, *value.coords]  # type: ignore[attr-defined]
        return {key: value[key] for key in keys if value[key].dtype.kind in "biufc"}
    # On the class, since a pandas frame may have a column of this name.
    if hasattr(type(value), "dtype") and getattr(value.dtype, "names", None):
        fields = value.dtype.names
        return {key: value[key] for key in fields if value.dtype[key].base.kind in "biufc"}
    frame = _as_frame(value, name)
    if frame is None:
        return None
    numeric = filter(_is_numeric, frame.iter_columns())
    return {column.name: column.to_native() for column in numeric}


def by_name(value: Any, name: str) -> Any:
    """Values of parameters as a dict, if they are labelled with names. Anything else as it is."""
    if is_pandas(value):
        named = value.ndim == 2 or value.index.dtype.kind not in "iu"
        return dict(value.items()) if named else value
    if is_xarray(value) and not isinstance(value, Mapping):
        for dimension in value.dims:
            labels = value.indexes.get(dimension, [None])
            if all(isinstance(label, str) for label in labels):
                return {label: value.sel({dimension: label}, drop=True) for label in labels}
    frame = _as_frame(value, name)
    return value if frame is None else {c.name: c.to_native() for c in frame.iter_columns()}


def unlabelled(value: Any, name: str) -> Any:
    """The values of a frame, a series or a DataArray, with NaN for nulls. Anything else as it is."""
    if is_xarray(value) and not isinstance(value, Mapping):
        return value.data
    if type(value) in (list, tuple) and value and (names := column_names(value[0], name)):
        for part in value:
            if (own := column_names(part, name)) and own != names and set(own) == set(names):
                raise ValueError(f"The frames in {name} list their columns in different orders.")
        return [unlabelled(part, name) for part in value]
    if is_pandas(value):
        return value.to_numpy(na_value=np.nan) if value.isna().any(axis=None) else value
    frame = _as_frame(value, name)
    if frame is None:
        return value
    for column in frame.iter_columns():
        if not _is_numeric(column):
            raise TypeError(
                f"{name} must hold numbers, but its column {column.name!r} has the type "
                f"{column.dtype}. Drop that column, or convert it."
            )
    columns = [column.to_numpy() for column in frame.iter_columns()]
    return np.column_stack(columns) if columns else np.empty((0, 0))


def _as_frame(value: Any, name: str) -> DataFrame[Any] | None:
    if isinstance(value, _NEVER_FRAMES) or (is_pandas(value) and value.ndim == 1):
        return None
    import narwhals.stable.v2 as nw  # here, since most programs never need it

    if is_pandas(value) and not value.columns.is_unique:
        twice = value.columns[value.columns.duplicated()][0]
        raise ValueError(f"{name} has several columns called {twice!r}. Rename or drop them.")
    if hasattr(type(value), "column_names") and hasattr(value, "__arrow_c_stream__"):
        return nw.from_arrow(value, backend="pyarrow")  # a table, or a batch of records
    frame = nw.from_native(value, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame. Pass its result, as from {name}.collect().")
    return frame if isinstance(frame, nw.DataFrame) else None


def _is_numeric(column: Series[Any]) -> bool:
    import narwhals.stable.v2 as nw

    dtype: Any = column.dtype
    if dtype == nw.Unknown:  # as complex numbers are
        return column.head(1).to_numpy().dtype.kind in "biufc"
    while isinstance(dtype, nw.Array):
        dtype = dtype.inner
    return dtype.is_numeric() or dtype == nw.Boolean
