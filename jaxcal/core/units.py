"""Refusing quantities with units, which NumPy would strip without converting them."""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxcal.core.frames import is_pandas, is_xarray

_PLAIN = frozenset({float, int, bool, complex, np.float64, type(None)})
_FIELDS = (numbers.Number, list, tuple, dict, jax.Array)


def check_unitless(value: object, name: str) -> None:
    for element in elements(value):
        unit = _unit_of(element)
        if unit not in ("", "dimensionless"):
            raise TypeError(
                f"{name} has the unit {unit}, but jaxcal works on plain numbers and converts nothing. "
                "Choose one system of units for all arguments, and pass the magnitudes: "
                f"q.m_as({unit!r}) with pint, or q.to_value({unit!r}) with astropy or unyt."
            )


def noted_unit(value: Any) -> str | None:
    """The unit that an xarray or pandas object names in its `attrs`."""
    unit = value.attrs.get("units") if is_xarray(value) or is_pandas(value) else None
    return None if unit is None else str(unit)


def check_same_unit(unit: str | None, other: str, value: object, name: str) -> None:
    own = noted_unit(value)
    if unit is not None and own is not None and own != unit:
        raise ValueError(
            f"By their attrs, {other} is in {unit!r} and {name} is in {own!r}, but jaxcal converts "
            f"nothing. Convert {name}, and pass its .to_numpy()."
        )


def elements(value: object) -> Iterator[Any]:
    """The objects that NumPy would turn into numbers, at any depth of lists. Plain ones are skipped."""
    if type(value) is np.ndarray and value.dtype.kind == "O":
        value = value.ravel().tolist()
    if not isinstance(value, list | tuple):
        yield value
    elif not _PLAIN.issuperset(map(type, value)):
        for part in value:
            yield from elements(part)


def _unit_of(value: Any) -> str:
    if isinstance(value, Mapping):
        return ""
    if hasattr(type(value), "isel"):  # xarray's, which may wrap a quantity
        return _unit_of(value.data)
    if is_pandas(value):
        dtypes = set(value.dtypes) if value.ndim == 2 else [value.dtype]
        return max(map(_unit_of, dtypes), default="")
    unit = getattr(value, "units", None)
    unit = getattr(value, "unit", None) if unit is None else unit
    # Text is a mere note, as in a netCDF file, and numbers are a field that has this name.
    is_field = type(unit) is np.ndarray or isinstance(unit, _FIELDS)
    return "" if unit is None or isinstance(unit, str) or is_field else str(unit)
