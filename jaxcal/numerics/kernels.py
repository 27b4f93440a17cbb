"""Compiling stretches of a program as single CPU kernels.

XLA runs each fused operation as a task of its own, and may hand it to another thread. A solver's
step is some eighty of those, on a few numbers each. XLA can compile a call whole, loops included,
but chooses that only for loops over a kilobyte or less. So here it is asked for by name.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core

from jaxcal.numerics import layout
from jaxcal.numerics.jaxprs import LOOPS, edited, operations, within

# What XLA can compile in such a kernel. Sorts, scatters, libraries and callbacks need its runtime,
# and so might any operation that is not listed.
_FUNCTIONS = """
    acos acosh asin asinh atan atanh cbrt cos cosh digamma erf erf_inv erfc exp exp2 expm1 lgamma
    log log2 log1p logistic rsqrt sin sinh tan tanh
"""
_ARITHMETIC = """
    abs add add_any and atan2 bitcast_convert_type ceil clamp complex conj convert_element_type div
    eq eq_to floor ge gt imag integer_pow is_finite le le_to lt lt_to max min mul ne neg nextafter
    not one_minus_square or polynomial pow real rem round select_n shift_left shift_right_arithmetic
    shift_right_logical sign sqrt square sub xor
"""
_ARRAYS = """
    argmax argmin broadcast_in_dim concatenate copy cummax cummin cumprod cumsum dynamic_slice
    dynamic_update_slice gather iota optimization_barrier pad platform_index reduce reduce_and
    reduce_max reduce_min reduce_or reduce_prod reduce_sum reshape rev slice split squeeze stack
    stop_gradient tile transpose unstack
"""
_RANDOM = "random_bits random_fold_in random_seed random_split random_unwrap random_wrap"
_CALLS = LOOPS | {"cond", "jit", "closed_call", "remat2"}
_CALLS |= {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
_FENCED = frozenset(_FUNCTIONS.split())
_PLAIN = _CALLS.union(_FENCED, *map(str.split, (_ARITHMETIC, _ARRAYS, _RANDOM)))

_LARGE = 2**15  # elements: from here on, XLA 0.12 prefers its threads and declines
_SMALL_PRODUCT = 2**12  # multiplications, beyond which a library's matrix product is faster
_SHORTEST = 24  # operations: fewer are a task or two anyway


def available() -> bool:
    # XLA may abort where it cannot make such a kernel, so only releases that were tried are asked.
    return not layout.current().side_by_side and jax.__version_info__ < (0, 13)


def as_kernel(function: Callable[..., Any], *arguments: Any) -> Any:
    """The one array that `function` returns. It must be plain, and is not to be differentiated."""

    def whole(jaxpr: Any) -> Any:
        return jaxpr.replace(eqns=_kernel(jaxpr.eqns, _inputs(jaxpr.eqns), list(jaxpr.outvars)))

    closed = edited(jax.make_jaxpr(function)(*arguments), whole)
    return core.jaxpr_as_fun(closed)(*jax.tree.leaves(arguments))[0]


def stored(array: Any) -> Any:
    """`array`, written to memory. XLA would otherwise work it out again for each use."""
    if not available():
        return lax.optimization_barrier(array)
    # XLA 0.10 removes a barrier before it fuses operations, but does not fuse across a call.
    return set_xla_metadata(jax.jit(lax.optimization_barrier)(array), inlineable=False)


def outlined(jaxpr: Any) -> Any:
    """`jaxpr`, with every long stretch of plain operations on small arrays as one kernel."""
    last_use = {
        id(variable): position
        for position, inputs in enumerate([*(e.invars for e in jaxpr.eqns), jaxpr.outvars])
        for variable in inputs
    }
    equations, end = [], 0
    for plain, group in itertools.groupby(jaxpr.eqns, lambda e: all(map(_fits, operations([e])))):
        stretch = list(group)
        end += len(stretch)
        if not plain:
            calls = _CALLS | {"shard_map"}
            equations += [within(e, outlined) if e.primitive.name in calls else e for e in stretch]
            continue
        inputs = _inputs(stretch)
        outputs = [v for e in stretch for v in e.outvars if last_use.get(id(v), -1) >= end]
        if inputs and outputs and _is_long(stretch):
            equations += _kernel(stretch, inputs, outputs)
        else:
            equations += stretch
    return jaxpr.replace(eqns=equations)


def _fits(equation: Any) -> bool:
    arrays = [variable.aval for variable in (*equation.invars, *equation.outvars)]
    if equation.primitive.name == "dot_general":
        (left, right, result), ((summed, _), _) = arrays, equation.params["dimension_numbers"]
        size = result.size * math.prod(left.shape[axis] for axis in summed)
        return size <= _SMALL_PRODUCT and left.dtype == right.dtype == result.dtype
    return equation.primitive.name in _PLAIN and all(
        0 < getattr(array, "size", 0) < _LARGE for array in arrays
    )


def _is_long(stretch: Sequence[Any]) -> bool:
    first = list(itertools.islice(operations(stretch), _SHORTEST))
    return len(first) == _SHORTEST or any(equation.primitive.name in LOOPS for equation in first)


def _inputs(stretch: list[Any]) -> list[Any]:
    made = {variable for equation in stretch for variable in equation.outvars}
    used = (v for equation in stretch for v in equation.invars if isinstance(v, core.Var))
    return [variable for variable in dict.fromkeys(used) if variable not in made]


def _kernel(stretch: list[Any], inputs: list[Any], outputs: list[Any]) -> list[Any]:
    """Equations that call `stretch` as a kernel."""
    # XLA aborts on a kernel with an unused input, and its own simplifying can leave one so. Hence
    # the inputs are results too. One barrier keeps those from being pruned, and another keeps
    # constants from being put in the inputs' place.
    results = outputs + inputs

    def stand_in(*arguments: Any) -> Any:
        blank = jax.jit(lambda *_: [lax.full(v.aval.shape, 0, v.aval.dtype) for v in results])
        first, *rest = blank(*lax.optimization_barrier(arguments))
        # A mark on a result goes to the call alone. As a context, it would reach the calls inside.
        marked = set_xla_metadata(first, xla_cpu_small_call=True, inlineable=False)
        return lax.optimization_barrier([marked, *rest])

    def filled(blank: Any) -> Any:
        return _fenced(blank.replace(invars=inputs, outvars=results, eqns=stretch))

    # Tracing a stand-in gives the call its form, and spares tracing the stretch again.
    before, call, mark, after = jax.make_jaxpr(stand_in)(
        *(variable.aval for variable in inputs)
    ).eqns
    return [
        before.replace(invars=inputs),
        within(call, filled),
        mark,
        after.replace(outvars=outputs + after.outvars[len(outputs) :]),
    ]


def _fenced(jaxpr: Any) -> Any:
    """`jaxpr`, with the fusion of operations ended after each function such as `exp`.

    In a kernel, LLVM does not vectorise a loop that reads one scalar before and after such a call.
    """

    equations = []
    for equation in jaxpr.eqns:
        if equation.primitive.name in _FENCED and equation.outvars[0].aval.size >= 8:
            call, mark = jax.make_jaxpr(stored)(equation.outvars[0].aval).eqns
            equations += [
                equation.replace(outvars=call.invars),
                call,
                mark.replace(outvars=equation.outvars),
            ]
        else:
            equations.append(
                within(equation, _fenced) if equation.primitive.name in _CALLS else equation
            )
    return jaxpr.replace(eqns=equations)
