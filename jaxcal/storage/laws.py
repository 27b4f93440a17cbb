"""The laws of a calibration's inputs, where a name and numbers describe them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxcal.simulation.draws.host import Distribution
from jaxcal.simulation.draws.inputs import Inputs
from jaxcal.simulation.draws.laws import Keys
from jaxcal.simulation.draws.sources import SOURCES
from jaxcal.storage.archive import Record
from jaxcal.storage.values import read_tree, write_tree

# The laws outside SciPy's two univariate base classes, with the attributes that define them.
_OTHERS = {
    "multivariate_normal": ("mean", "cov"),
    "multivariate_t": ("loc", "shape", "df"),
    "dirichlet": ("alpha",),
    "multinomial": ("n", "p"),
    "Normal": ("mu", "sigma"),
    "Uniform": ("a", "b"),
}


class _IsCode(Exception):
    """No name and numbers give this law's draws."""


def write_inputs(inputs: Inputs) -> Record | None:
    """None unless all of the inputs can be stored."""
    try:
        return write_tree(inputs.tree, _write_law)
    except _IsCode:
        return None


def read_inputs(record: Record | None, tabulated: tuple[int, ...], draws: str) -> Inputs:
    return Inputs(None, read_tree(record, _read_law), tabulated, SOURCES[draws])


def _write_law(law: Distribution) -> Record:
    if isinstance(law, Keys):
        return {"kind": "keys"}
    for name, args, keywords in _descriptions(law):
        # A subclass or a setting can hide behind a familiar name, so the draws decide.
        with contextlib.suppress(TypeError, ValueError):
            record = {
                "kind": "scipy",
                "name": name,
                "args": [_numbers(value) for value in args],
                "keywords": {key: _numbers(value) for key, value in keywords.items()},
            }
            rebuilt = _read_law(record)
            families = [type(getattr(each, "dist", each)) for each in (law, rebuilt)]
            draws = (Inputs(None, each).draw(8, (0,)) for each in (law, rebuilt))
            if issubclass(*families) and _is_scipy(families[0]) and np.array_equal(*draws):
                return record
    raise _IsCode


def _descriptions(law: Distribution) -> Iterator[tuple[Any, Any, dict[str, Any]]]:
    family = getattr(law, "dist", law)
    yield getattr(family, "name", None), getattr(law, "args", ()), getattr(law, "kwds", {})
    for name, attributes in _OTHERS.items():
        if all(hasattr(law, attribute) for attribute in attributes):
            yield name, (), {attribute: getattr(law, attribute) for attribute in attributes}


def _is_scipy(family: type) -> bool:
    return family.__module__.startswith("scipy.stats")


def _numbers(value: object) -> Any:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError("A law's parameters must be numbers.")
    return array if array.ndim else array.item()


def _read_law(record: Record) -> Any:
    if record["kind"] == "keys":
        return Keys()
    from scipy import stats  # slow to import, and a fit does not need it

    name = record["name"]
    family = vars(stats).get(name)
    known = name in _OTHERS or isinstance(family, stats.rv_continuous | stats.rv_discrete)
    if family is None or not known:
        raise ValueError(f"{name!r} is not a distribution in scipy.stats.")
    return family(*record["args"], **record["keywords"])
