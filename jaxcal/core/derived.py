"""Calling a function of the parameters, whether it takes them whole or by name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

from jaxcal.core.parameters import VECTOR_NAMES, Parameters
from jaxcal.numerics.namespace import PyTree


def as_model(g: Callable[..., Any], parameters: Parameters) -> Callable[[None, Any], Any]:
    """`g` with the signature `(x, theta)`."""
    try:
        arguments = list(inspect.signature(g).parameters.values())
    except ValueError:  # a built-in function
        arguments = []
    named = [p for p in arguments if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    required = [p.name for p in named if p.default is p.empty]
    parts = _parts(parameters)
    places = {p.name: parts[p.name] for p in named if p.name in parts}
    if len(required) <= 1:
        if not named or named[0].name not in parts or set(required) - set(places):
            return functools.partial(_whole, g)
        if named[0].name in VECTOR_NAMES and parameters.tree.kind not in ("dict", "object"):
            return functools.partial(_whole, g)
        return functools.partial(_by_name_or_whole, g, places)
    if set(required) <= set(parts):
        return functools.partial(_by_name, g, places)
    in_order = dict(zip(required, parts.values(), strict=False))
    if len(required) == len(parts) and places.items() <= in_order.items():
        return functools.partial(_by_name, g, in_order)
    raise ValueError(
        f"derive's function takes {', '.join(required)}, but the parameters are "
        f"{', '.join(parts) or parameters.names[0]}. Use their names, or one argument for all."
    )


def _parts(parameters: Parameters) -> dict[str, Hashable]:
    """The name of each top-level part of `theta`, with its key or position."""
    tree = parameters.tree
    if tree.kind in ("dict", "object"):
        return {str(key): key for key in tree.keys}
    if tree.kind == "array" and not tree.shape:
        return {}
    if tree.kind == "array" and len(tree.shape) == 1:
        return {name: i for i, name in enumerate(parameters.names)}
    # Each argument of the model gives its name to all that is under it.
    heads = dict.fromkeys(name.partition("[")[0].partition(".")[0] for name in parameters.names)
    count = len(tree.children) or tree.shape[0]
    names = heads if len(heads) == count else [f"theta[{i}]" for i in range(count)]
    return {name: i for i, name in enumerate(names)}


def _whole(g: Callable[..., Any], x: None, theta: PyTree) -> Any:
    return g(theta)


def _by_name(g: Callable[..., Any], places: dict[str, Any], x: None, theta: PyTree) -> Any:
    def part(place: Any) -> Any:
        is_field = isinstance(place, str) and not isinstance(theta, dict)
        return getattr(theta, place) if is_field else theta[place]

    return g(**{name: part(place) for name, place in places.items()})


def _by_name_or_whole(g: Callable[..., Any], places: dict[str, Any], x: None, theta: PyTree) -> Any:
    """`lambda k: 1 / k` wants one parameter, but `lambda b: b["a"] / b["b"]` wants all."""
    try:
        return _by_name(g, places, x, theta)
    except (TypeError, IndexError, AttributeError):
        return g(theta)
