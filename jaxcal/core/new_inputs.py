"""Reading the inputs of a prediction as those of the fit were read."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxcal.core.frames import column_labels, is_xarray, numeric_columns, with_columns
from jaxcal.core.units import check_same_unit, noted_unit
from jaxcal.numerics.namespace import PyTree


class InputLabels(NamedTuple):
    """What the labels of a fit's `x` said, which its numbers alone do not. All are text."""

    columns: tuple[str, ...] = ()  # of a design matrix
    # Those of a DataArray, each with any names along it.
    dimensions: tuple[tuple[str, tuple[str, ...]], ...] = ()
    units: tuple[tuple[str, str], ...] = ()  # from `attrs`, for each part that has one


NO_LABELS = InputLabels()


def input_labels(x: PyTree, columns: Sequence[Any] = ()) -> InputLabels:
    units = ((name, noted_unit(part)) for name, part in _parts(x).items())
    noted = tuple((name, unit) for name, unit in units if unit is not None)
    return InputLabels(tuple(map(str, columns)), tuple(_dimensions(x).items()), noted)


def check_like_fitted(x: PyTree, labels: InputLabels) -> None:
    """Refuse an `x` whose units, dimensions or named variables are arranged unlike the fit's."""
    parts = _parts(x)
    for name, unit in labels.units:
        check_same_unit(unit, f"the fit's {name}", parts.get(name), name)
    fitted = dict(labels.dimensions)
    given = _dimensions(x)
    if fitted.keys() == given.keys() and list(fitted) != list(given):
        raise ValueError(
            f"x has the dimensions {tuple(given)}, but the fit's had {tuple(fitted)}. Transpose it, or "
            "pass .to_numpy() to go by position."
        )
    if labels.columns:  # those of a design matrix are matched by name
        return
    for dimension in fitted.keys() & given.keys():
        then, now = fitted[dimension], given[dimension]
        if then != now and set(then) == set(now):
            raise ValueError(
                f"x lists {dimension!r} in another order than the fit's did. Reorder it with "
                f".sel({dimension}={list(fitted[dimension])}), or pass .to_numpy() to go by position."
            )


def columns_in_order(x: PyTree, *namings: Sequence[str]) -> Any:
    """`x` with its columns in the first naming that it uses. With none, they go by position."""
    own = {str(label): label for label in column_labels(x, "x") or ()}
    used = [naming for naming in namings if own.keys() & set(naming)]
    for naming in used:
        if own.keys() >= set(naming) and len(set(naming)) == len(naming):
            return with_columns(x, [own[label] for label in naming], "x")
    if used and (lacking := [label for label in used[0] if label not in own]):
        raise ValueError(f"x lacks the columns {', '.join(lacking)}.")
    return x


def _dimensions(x: PyTree) -> dict[str, tuple[str, ...]]:
    if not is_xarray(x) or isinstance(x, Mapping):
        return {}
    # Numbers along a dimension are positions, which a prediction is free to choose.
    indexes = {str(dimension): x.indexes.get(dimension, ()) for dimension in x.dims}
    return {
        key: tuple(name for name in own if isinstance(name, str)) for key, own in indexes.items()
    }


def _parts(x: PyTree) -> dict[str, Any]:
    if is_xarray(x) and isinstance(x, Mapping):
        x = numeric_columns(x, "x")
    if isinstance(x, Mapping):
        return {f"x[{key!r}]": part for key, part in x.items()}
    if isinstance(x, tuple) and x and hasattr(x[0], "shape"):
        return {f"x[{i}]": part for i, part in enumerate(x)}
    return {"x": x}
