"""Walking and editing traced programs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax.extend import core

LOOPS = frozenset({"scan", "while"})


def operations(equations: Sequence[Any]) -> Iterator[Any]:
    """The equations, and those of the programs that they call."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from operations(inner.eqns)


def largest_array(equations: Sequence[Any]) -> int:
    """The size of the largest result of any operation, and at least 1."""
    results = (variable.aval for e in operations(equations) for variable in e.outvars)
    return max([1, *(getattr(result, "size", 1) for result in results)])


def edited(value: Any, edit: Callable[[Any], Any]) -> Any:
    """`value` with `edit` applied to it, if it is a program or a tuple of them."""
    if isinstance(value, core.Jaxpr):
        return edit(value)
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=edit(value.jaxpr))
    if isinstance(value, tuple) and any(core.jaxprs_in_params({"": value})):
        return getattr(value, "_make", tuple)(edited(part, edit) for part in value)
    return value


def within(equation: Any, edit: Callable[[Any], Any]) -> Any:
    """`equation`, with `edit` applied to the programs that it calls."""
    return equation.replace(params={name: edited(v, edit) for name, v in equation.params.items()})


def with_constants(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to its constants at any depth, if it is a program or has some."""
    if isinstance(value, tuple) and any(core.jaxprs_in_params({"": value})):
        return getattr(value, "_make", tuple)(with_constants(part, change) for part in value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value

    def changed(equation: Any) -> Any:
        params = {name: with_constants(part, change) for name, part in equation.params.items()}
        return equation.replace(params=params)

    value = edited(value, lambda jaxpr: jaxpr.replace(eqns=list(map(changed, jaxpr.eqns))))
    constants = getattr(value, "consts", ())
    return value.replace(consts=list(map(change, constants))) if constants else value
