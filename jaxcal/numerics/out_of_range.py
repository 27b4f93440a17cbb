"""Running a traced program while noting its indices that are out of range, and their effect."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxcal.numerics import trees
from jaxcal.numerics.jaxprs import Equation, Program, operations
from jaxcal.numerics.lanes import select
from jaxcal.numerics.lookups import programs_of, starts_and_limits, unchecked_lookups
from jaxcal.numerics.namespace import AnyArray, PyTree

EVERY_LOOKUP = -1
_CALLS = frozenset(
    {"jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"}
)


class OutOfRange(NamedTuple):
    """For each of a program's lookups, the index out of range that came nearest to being in it."""

    excess: AnyArray  # by how much it missed; infinite if none did
    value: AnyArray
    length: AnyArray  # of the axis


_Results = tuple[list[Array], OutOfRange]


def track_out_of_range(
    function: Callable[..., Array], arguments: Sequence[PyTree], lookup: Array | int, factor: Array
) -> tuple[Array, OutOfRange]:
    """`function(*arguments)`, and its indices that are out of range.

    The values at such indices of the lookup numbered `lookup` are scaled by `factor`. If the output
    then differs from that at a factor of 1, it depends on them.
    """
    program = jax.make_jaxpr(function)(*arguments)
    numbers = {key: i for i, key in enumerate(dict.fromkeys(map(id, unchecked_lookups(program))))}
    none = OutOfRange(*jnp.full((3, max(len(numbers), 1)), np.inf, factor.dtype))
    interpreter = _Interpreter(numbers, lookup, factor)
    (output,), found = interpreter.program(program, jax.tree.leaves(arguments), none)
    return output, found


class _Interpreter(NamedTuple):
    numbers: dict[int, int]  # of the lookups, by the identity of their equations
    lookup: Array | int
    factor: Array

    def program(self, program: Program, arguments: Sequence[PyTree], found: OutOfRange) -> _Results:
        jaxpr: Program = getattr(program, "jaxpr", program)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values.update(zip(jaxpr.constvars, getattr(program, "consts", ()), strict=True))

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, core.Literal) else values[variable]

        for equation in jaxpr.eqns:
            results, found = self.equation(equation, list(map(read, equation.invars)), found)
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars)), found

    def equation(self, equation: Equation, operands: list[Array], found: OutOfRange) -> _Results:
        name = equation.primitive.name
        if id(equation) in self.numbers:
            return self.indexed(equation, operands, found)
        if any(id(inner) in self.numbers for inner in operations([equation])):
            if name in _CALLS:
                return self.program(programs_of(equation)[0], operands, found)
            if name in ("scan", "while", "cond"):
                return getattr(self, f"{name}_")(equation, operands, found)
        results = _bind(equation, operands)
        return results if equation.primitive.multiple_results else [results], found

    def indexed(self, equation: Equation, operands: list[Array], found: OutOfRange) -> _Results:
        number = self.numbers[id(equation)]
        result = _bind(equation, operands)
        starts, limits, lengths = starts_and_limits(equation, operands)
        if not np.size(starts):
            return [result], found
        starts = jnp.asarray(starts, self.factor.dtype)
        # A negative label is the usual way to leave an element out of a sum over segments.
        before = 0 if equation.primitive.name.startswith("scatter") else -starts
        excess = jnp.maximum(before, starts - limits).ravel()
        excess = jnp.where(excess > 0, excess, np.inf)
        nearest = jnp.argmin(excess)
        start = starts.ravel()[nearest]
        length = jnp.asarray(lengths)[nearest % len(lengths)]
        # JAX has added the length to a negative index, and a window misses by its far end.
        index = jnp.where(start < 0, start - length, length - 1 + excess[nearest])
        is_nearer = excess[nearest] < found.excess[number]
        missed = OutOfRange(excess[nearest], index, length)
        nearer = select(is_nearer, missed, trees.take(found, number))
        found = jax.tree.map(lambda every, own: every.at[number].set(own), found, nearer)
        chosen = (self.lookup == number) | (self.lookup == EVERY_LOOKUP)
        affected = _affected(equation, operands, result, jnp.isfinite(excess[nearest]))
        disturbed = affected & chosen & (self.factor != 1)
        return [jnp.where(disturbed, _scaled(result, self.factor), result)], found

    def scan_(self, equation: Equation, operands: list[Array], found: OutOfRange) -> _Results:
        params = equation.params
        body = params["jaxpr"]

        def whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            """How many lack the axis that is scanned. Releases of JAX record this in different ways."""
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        end = whole(equation.invars, body.jaxpr.invars)
        carried = whole(equation.outvars, body.jaxpr.outvars)
        constants = operands[: end - carried]
        first = operands[end - carried : end]
        rows = operands[end:]

        def step(state: PyTree, row: PyTree) -> PyTree:
            results, found = self.program(body, [*constants, *state[0], *row], state[1])
            return (results[:carried], found), results[carried:]

        (last, found), stacked = lax.scan(
            step, (first, found), rows, length=params["length"], reverse=params["reverse"]
        )
        return [*last, *stacked], found

    def while_(self, equation: Equation, operands: list[Array], found: OutOfRange) -> _Results:
        params = equation.params
        middle = params["cond_nconsts"]
        end = middle + params["body_nconsts"]

        def tested(state: list[Array], found: OutOfRange) -> tuple[Array, list[Array], OutOfRange]:
            (goes_on,), found = self.program(params["cond_jaxpr"], operands[:middle] + state, found)
            return goes_on, state, found

        def step(carry: PyTree) -> PyTree:
            goes_on, state, found = carry
            new, found = self.program(params["body_jaxpr"], operands[middle:end] + state, found)
            # Under vmap, each member has its own test.
            new = [
                jnp.where(goes_on.T, a.T, b.T).T if goes_on.ndim else a
                for a, b in zip(new, state, strict=True)
            ]
            return tested(new, found)

        first = tested(operands[end:], found)
        return lax.while_loop(lambda carry: jnp.any(carry[0]), step, first)[1:]

    def cond_(self, equation: Equation, operands: list[Array], found: OutOfRange) -> _Results:
        branches = [
            lambda branch=branch: self.program(branch, operands[1:], found)
            for branch in equation.params["branches"]
        ]
        return lax.switch(operands[0], branches)


def _bind(equation: Equation, operands: Sequence[Any], **changes: Any) -> Any:
    params = equation.primitive.get_bind_params({**equation.params, **changes})
    return equation.primitive.bind(*operands, **params)


def _affected(
    equation: Equation, operands: list[Array], result: Array, any_outside: Array
) -> Array:
    """The elements of `result` that depend on an index out of range."""
    name = equation.primitive.name
    if name == "gather":
        nothing = jnp.zeros(np.shape(operands[0]), bool)
        mode = lax.GatherScatterMode.FILL_OR_DROP
        return _bind(equation, [nothing, operands[1]], mode=mode, fill_value=True)
    if name in ("scatter-add", "scatter-sub"):  # where to drop a zero does no harm
        kept = _bind(equation, operands, mode=lax.GatherScatterMode.CLIP)
        return any_outside & ~jnp.allclose(kept, result, atol=0, equal_nan=True)
    return any_outside


def _scaled(value: Array, factor: Array) -> Array:
    """Another value, of the same sign, so that a loop that depends on it still ends."""
    if value.dtype == bool:
        return ~value
    if value.dtype.kind in "iu":
        return jnp.where(factor > 1, value + 1, value - 1)
    usable = jnp.isfinite(value) & (value != 0)
    return (jnp.where(usable, value, 1) * factor).astype(value.dtype)
