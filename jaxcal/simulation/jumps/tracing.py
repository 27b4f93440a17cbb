"""Whether a program has any operation that could make it jump."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend import core

from jaxcal.numerics.elementwise import CONTINUOUS
from jaxcal.numerics.jaxprs import reached_from

_ROUNDING = frozenset({"floor", "ceil", "round", "rem"})
_BRANCHING = frozenset(
    {
        *("lt", "le", "gt", "ge", "eq", "ne", "lt_to", "le_to", "eq_to", "is_finite", "sign"),
        *("argmax", "argmin", "sort", "top_k", "approx_top_k", "atan2"),
        *("reduce_precision", "bitcast_convert_type", "pure_callback", "ffi_call"),
        "random_gamma",  # a rejection sampler
    }
)
_WITH_CUTS = frozenset({"log", "log1p", "sqrt", "rsqrt", "pow"})  # in the complex plane


class Suspicion(enum.IntEnum):
    NONE = 0
    BRANCHES = 1
    ROUNDS = 2


def suspicion(jaxpr: core.Jaxpr) -> Suspicion:
    """The worst of the operations that the program's last argument may reach.

    Whatever reaches a loop or a jitted helper is taken to reach all that is in it.
    """
    reached = reached_from(jaxpr, [variable is jaxpr.invars[-1] for variable in jaxpr.invars])
    suspects = [e for e in jaxpr.eqns if not reached.isdisjoint(map(id, e.invars))]
    return _of_all(suspects)


def _of_all(equations: Sequence[core.JaxprEqn]) -> Suspicion:
    worst = Suspicion.NONE
    for equation in equations:
        if equation.params.get("name") != CONTINUOUS:
            called = (_of_all(inner.eqns) for inner in core.jaxprs_in_params(equation.params))
            worst = max(worst, _of_operation(equation), *called)
    return worst


def _of_operation(equation: core.JaxprEqn) -> Suspicion:
    name = equation.primitive.name
    if not any(_holds(variable, jnp.inexact) for variable in equation.invars):
        return Suspicion.NONE
    to_whole = name == "convert_element_type" and not _holds(equation.outvars[0], jnp.inexact)
    if name in _ROUNDING or to_whole:
        return Suspicion.ROUNDS
    has_cut = name in _WITH_CUTS and _holds(equation.outvars[0], jnp.complexfloating)
    return Suspicion.BRANCHES if name in _BRANCHING or has_cut else Suspicion.NONE


def _holds(variable: core.Var | core.Literal, kind: type) -> bool:
    dtype = getattr(variable.aval, "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, kind)
