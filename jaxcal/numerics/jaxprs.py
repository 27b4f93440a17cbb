"""Walking and editing traced programs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core

# JAX types a variable's `aval` without its shape or dtype, so its own class would not check.
Equation: TypeAlias = Any  # a `core.JaxprEqn`
Program: TypeAlias = Any  # a `core.Jaxpr` or `core.ClosedJaxpr`

LOOPS = frozenset({"scan", "while"})


def operations(equations: Sequence[Equation]) -> Iterator[Equation]:
    """The equations, and those of the programs that they call."""
    for equation in equations:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from operations(inner.eqns)


def reached_from(jaxpr: core.Jaxpr, marked: Sequence[bool]) -> set[int]:
    """The `id` of each variable that may depend on one of the `marked` arguments.

    Jitted helpers are followed exactly. Whatever reaches a loop is taken to reach all its results.
    """
    reached = set(map(id, itertools.compress(jaxpr.invars, marked)))
    for equation in jaxpr.eqns:
        inputs = [id(variable) in reached for variable in equation.invars]
        results = [any(inputs)] * len(equation.outvars)
        if equation.primitive.name == "jit" and any(inputs):
            inner = equation.params["jaxpr"].jaxpr
            inside = reached_from(inner, inputs)
            results = [id(variable) in inside for variable in inner.outvars]
        reached.update(map(id, itertools.compress(equation.outvars, results)))
    return reached


def largest_array(equations: Sequence[Equation]) -> int:
    """The size of the largest result of any operation, and at least 1."""
    results = (variable.aval for e in operations(equations) for variable in e.outvars)
    return max([1, *(getattr(result, "size", 1) for result in results)])


def substituted(
    program: core.ClosedJaxpr, rule: Callable[[Equation], Callable[..., object] | None]
) -> core.ClosedJaxpr:
    """`program` with each operation, at any depth, replaced by the function that `rule` gives.

    The trace is finished and its derivatives are taken, so a replacement needs no rule for them.
    """

    def applies(equations: Sequence[Equation]) -> bool:
        return any(map(rule, operations(equations)))

    def edit(equation: Equation) -> Equation:
        if not applies([equation]):
            return equation
        function = rule(equation)
        if function is None:
            params = {name: _edited(part, edit) for name, part in equation.params.items()}
            return equation.replace(params=params)
        (call,) = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in equation.invars)).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    return _edited(program, edit) if applies(program.eqns) else program


def with_constants(value: Any, change: Callable[[Any], Any]) -> Any:
    """`value` with `change` applied to its constants at any depth, if it is a program or has some."""
    if _holds_programs(value):
        return getattr(value, "_make", tuple)(with_constants(part, change) for part in value)
    if not isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return value

    def edit(equation: Equation) -> Equation:
        params = {name: with_constants(part, change) for name, part in equation.params.items()}
        return equation.replace(params=params)

    value = _edited(value, edit)
    constants = getattr(value, "consts", ())
    return value.replace(consts=list(map(change, constants))) if constants else value


def _edited(value: Any, edit: Callable[[Equation], Equation]) -> Any:
    """`value` with `edit` applied to its equations, if it is a program or a tuple of them."""
    if isinstance(value, core.Jaxpr):
        return value.replace(eqns=list(map(edit, value.eqns)))
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_edited(value.jaxpr, edit))
    if _holds_programs(value):
        return getattr(value, "_make", tuple)(_edited(part, edit) for part in value)
    return value


def _holds_programs(value: object) -> bool:
    return isinstance(value, tuple) and any(core.jaxprs_in_params({"": value}))
