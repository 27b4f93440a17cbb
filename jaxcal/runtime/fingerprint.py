"""Recognising users' code, so that an equal model compiles once and a changed one never is stale."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import hashlib
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.stages import Traced

from jaxcal.numerics.jaxprs import Program, operations
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.tracing import captured_arrays, forget_helpers, note, with_trace

# Libraries whose functions are taken to depend on their arguments alone.
_LIBRARIES = frozenset(
    {"builtins", "cmath", "diffrax", "equinox", "functools", "itertools", "jax", "jaxcal", "jaxlib"}
    | {"math", "numpy", "operator", "optax", "scipy"}
)
# Names by which such libraries reach something that can change.
_IMPURE = frozenset(
    {"__import__", "config", "eval", "exec", "fromfile", "genfromtxt", "getattr", "globals"}
    | {"input", "io", "load", "loadtxt", "memmap", "open", "rvs", "vars"}
)
# How the names begin of operations whose derivative does not follow from their lowered form.
_DERIVATIVE_RULES = ("custom_", "linear_call", "stop_gradient")
_ATOMS = frozenset({type(None), type(...), bool, int, str, bytes, range})
_JITTED = type(jax.jit(abs))


class _Opaque(Exception):
    """What this value does cannot be told from its contents."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class KeyedCode:
    """Users' code as a static argument. Equal keys promise equal behaviour."""

    code: Any = dataclasses.field(compare=False)
    key: Hashable


ABSENT = KeyedCode(None, "absent")  # in a result that was loaded without its code


def absent(subject: str, argument: str | None = None) -> ValueError:
    """The error for code that is `ABSENT`. `load` takes it as `argument`, beside the model."""
    also = f", {argument}=..." if argument else ""
    return ValueError(
        f"This needs {subject}, which a saved result does not hold. Load it with "
        f"jc.load(path, model=...{also})."
    )


def fingerprint(
    code: Any, probe: Callable[..., Any] | None, arguments: PyTree, dtype: str | None
) -> KeyedCode:
    """Key `code` by what it is made of or, failing that, by the program `probe(*arguments)`.

    Without a `dtype` this is the user's own trace, where nothing is cached.
    """
    if dtype is None:
        return KeyedCode(code, id(code))
    try:
        return KeyedCode(code, _walk(code, []))
    except _Opaque:
        forget_helpers()
        if probe is None:
            return KeyedCode(code, _Identity(code))
    digest, calls_back = with_trace(probe, arguments, dtype, _digest)
    # A callback's text does not say which Python function it calls.
    return KeyedCode(code, _WithCallback(digest, _Identity(code)) if calls_back else digest)


def is_complete(key: Hashable) -> bool:
    """Whether a key from `fingerprint` covers all that the code reads. A callback may read anything."""
    return not isinstance(key, _WithCallback)


class _WithCallback(NamedTuple):
    digest: bytes
    code: _Identity


def _digest(traced: Traced) -> tuple[bytes, bool]:
    digest = hashlib.sha256()
    calls_back = False
    for program, text in [(traced, traced.lower().as_text()), *_derivative(traced.jaxpr)]:
        digest.update(text.encode())
        calls_back |= "callback" in text
        # Newer JAX passes large constants as arguments, which leaves their values out of the text.
        for array in captured_arrays(program.jaxpr):
            is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(array) if is_key else array).tobytes())
    return digest.digest(), calls_back


def _derivative(closed: Program) -> list[tuple[Traced, str]]:
    """The trace and text of the derivative in the last argument, if the program has rules for it."""
    names = {equation.primitive.name for equation in operations(closed.jaxpr.eqns)}
    has_rules = any(name.startswith(_DERIVATIVE_RULES) for name in names)
    if not has_rules or not jnp.issubdtype(closed.in_avals[-1].dtype, jnp.inexact):
        return []

    def forward(*arguments: jax.Array) -> PyTree:
        *others, last = arguments
        return jax.jvp(functools.partial(core.jaxpr_as_fun(closed), *others), (last,), (last,))

    def reverse(*arguments: jax.Array) -> PyTree:
        def outputs(last: jax.Array) -> list[jax.Array]:
            results = core.jaxpr_as_fun(closed)(*arguments[:-1], last)
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        values, pullback = jax.vjp(outputs, arguments[-1])
        return values, pullback(values)

    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in closed.in_avals]
    for way in (forward, reverse):
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):
            traced = jax.jit(way).trace(*shapes)
            return [(traced, traced.lower().as_text())]
    return []


class _Identity:
    """Equal only for one object, which it keeps alive so that its address is not used again."""

    def __init__(self, value: Any) -> None:
        method = isinstance(value, types.MethodType)
        self.parts = (value.__self__, value.__func__) if method else (value,)

    def __hash__(self) -> int:
        return id(self.parts[0])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Identity):
            return False
        return list(map(id, self.parts)) == list(map(id, other.parts))


def _walk(value: Any, path: list[int]) -> Any:
    """A key from the contents of `value`. `path` holds the ids of its containers, to find cycles."""
    kind = type(value)
    if kind in _ATOMS:
        return kind, value
    if kind is float or kind is complex:
        return repr(value)
    if kind is types.ModuleType:
        if value.__name__.partition(".")[0] not in _LIBRARIES or "numpy.random" in value.__name__:
            raise _Opaque
        return value
    if path and callable(value) and not _is_library(value):
        forget_helpers()  # JAX may have kept its trace, as that of a jitted function or a loop
    if id(value) in path:
        return path.index(id(value))
    if len(path) > 30:
        raise _Opaque
    path = [*path, id(value)]
    if kind is types.FunctionType:
        return _walk_function(value, path)
    if kind is np.ndarray or isinstance(value, np.generic | jax.Array):
        if isinstance(value, jax.core.Tracer) or getattr(value.dtype, "kind", "V") not in "biufc":
            raise _Opaque
        note(value)
        content = np.ascontiguousarray(value)
        digest = content.tobytes() if content.size < 512 else hashlib.sha1(content.data).digest()
        return kind, value.dtype, value.shape, getattr(value, "weak_type", None), digest
    if kind in (list, tuple) or (isinstance(value, tuple) and _is_library(kind)):
        return kind, *(_walk(part, path) for part in value)
    if kind is dict:
        return kind, *(_walk(item, path) for item in value.items())
    if kind is slice:
        return kind, _walk((value.start, value.stop, value.step), path)
    if kind is functools.partial:
        return kind, _walk((value.func, value.args, value.keywords), path)
    if _is_library(value):
        return _Identity(value)
    if kind is _JITTED:
        return kind, _walk(value.__wrapped__, path)
    if kind is jax.custom_jvp or kind is jax.custom_vjp:
        # The lowered program would show the function, but not its rule.
        return kind, _walk(vars(value), path)
    if dataclasses.is_dataclass(value) and _is_library(kind):
        return kind, _walk([getattr(value, f.name) for f in dataclasses.fields(value)], path)
    raise _Opaque


def _walk_function(function: types.FunctionType, path: list[int]) -> Hashable:
    if _is_library(function):
        return function
    try:
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        raise _Opaque from None
    held = [*cells, function.__defaults__, function.__kwdefaults__, function.__dict__ or None]
    scope = function.__globals__
    if scope.get("__name__", "").partition(".")[0] in _LIBRARIES - {"jaxcal"}:
        return function.__code__, *(_walk(part, path) for part in held)
    digest, read, names = _read_code(function.__code__)
    held += [scope.get(name) for name in read]
    if names & _IMPURE or ("random" in names and any(part is np for part in held)):
        raise _Opaque
    return digest, *(_walk(part, path) for part in held)


def _is_library(value: object) -> bool:
    """Whether `value` is a function or class that a well-known library exports."""
    module = getattr(value, "__module__", None) or ("numpy" if type(value) is np.ufunc else "")
    name = getattr(value, "__name__", None)
    return (
        module.partition(".")[0] in _LIBRARIES
        and not module.startswith(("numpy.random", "jaxcal.examples"))
        and isinstance(name, str)
        and name not in _IMPURE
        and getattr(sys.modules.get(module), name, None) is value
    )


@functools.lru_cache(maxsize=1024)
def _read_code(code: types.CodeType) -> tuple[bytes, tuple[str, ...], frozenset[str]]:
    """A digest that ignores where the code stands, the globals it reads, and all its names."""
    instructions = list(dis.get_instructions(code))
    read = {i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    names = set(code.co_names)
    if any(i.opname == "IMPORT_NAME" for i in instructions):
        names.add("__import__")
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            constant, inner_read, inner_names = _read_code(constant)
            read.update(inner_read)
            names.update(inner_names)
        constants.append(constant)
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parts = (code.co_code, code.co_exceptiontable, constants, code.co_names, arguments)
    return hashlib.sha256(repr(parts).encode()).digest(), tuple(sorted(read)), frozenset(names)
