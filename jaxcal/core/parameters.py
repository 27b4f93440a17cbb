"""Parameters: the user's structure and names on one side, a flat vector on the other."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcal.core.arrays import as_array, is_rectangular, on_device
from jaxcal.core.caching import BoundedCache
from jaxcal.core.frames import by_name
from jaxcal.core.units import check_unitless, elements
from jaxcal.numerics.namespace import AnyArray, PyTree, namespace

MAX_PARAMETERS = 5_000
VECTOR_NAMES = ("p", "theta", "params")  # arguments that are taken to stand for all parameters

Names = str | Iterable[Hashable]  # one name, or several


class Node(NamedTuple):
    """The structure of `start`. Unlike JAX's, it keeps the order of a dict's keys."""

    kind: str  # "array", "dict", "list", "tuple", or "object" for any other pytree
    shape: tuple[int, ...] = ()
    keys: tuple[Any, ...] = ()
    children: tuple[Node, ...] = ()
    treedef: Any = None  # for an "object"


@dataclasses.dataclass(frozen=True)
class Parameters:
    tree: Node
    names: tuple[str, ...]
    call: str  # the model takes "theta" whole, or spread as "positions" or "keywords"
    free: tuple[int, ...]
    # The names that the values would have if spread, while the signature leaves that open.
    arguments: tuple[str, ...] = ()

    def called(self, spread: bool) -> Parameters:
        """With the way of calling decided: one argument for each value if `spread`."""
        if spread:
            return Parameters(self.tree, self.arguments, "positions", self.free)
        return Parameters(self.tree, self.names, self.call, self.free)

    def unpack(self, vector: AnyArray) -> PyTree:
        """The structure of `start`, from a vector (NumPy or JAX) on the last axis."""
        if self.tree.kind == "array" and len(self.tree.shape) == 1:
            return vector
        offset = 0

        def build(node: Node) -> PyTree:
            nonlocal offset
            if node.kind == "array":
                begin = offset
                offset += math.prod(node.shape)
                part = vector[..., begin:offset].reshape(vector.shape[:-1] + node.shape)
                return part[()]
            parts = [build(child) for child in node.children]
            if node.kind == "object":
                return node.treedef.unflatten(parts)
            if node.kind == "dict":
                return dict(zip(node.keys, parts, strict=True))
            return parts if node.kind == "list" else tuple(parts)

        return build(self.tree)

    def apply(self, function: Callable[..., Any], x: PyTree, vector: AnyArray) -> Any:
        """Call the user's function in the way that its signature asks for."""
        theta = self.unpack(vector)
        try:
            return self._call(function, x, theta)
        except (TypeError, AttributeError):
            if not _can_stack(x):
                raise
        # `curve_fit` makes one array of a tuple, so its models may use `x[0, :]` or `x.T`.
        return self._call(function, namespace(*x).stack(x), theta)

    def _call(self, function: Callable[..., Any], x: PyTree, theta: PyTree) -> Any:
        if self.call == "keywords":
            return function(x, **theta)
        return function(x, *theta) if self.call == "positions" else function(x, theta)

    def widen(self, free_values: np.ndarray, rest: Any = 0.0) -> np.ndarray:
        """Values for all parameters, from those of the free ones on the last axis."""
        if len(self.free) == len(self.names):
            return free_values
        values = np.empty((*free_values.shape[:-1], len(self.names)), free_values.dtype)
        values[...] = rest
        values[..., self.free] = free_values
        return values

    def covered(self, name: object, argument: str) -> list[int]:
        """The positions of a parameter, or of all the elements under a parent's name."""
        prefixes = (f"{name}.", f"{name}[")
        found = [
            i for i, own in enumerate(self.names) if own == str(name) or own.startswith(prefixes)
        ]
        if not found:
            shown = first_names(self.names)
            raise ValueError(f"{argument} names {name!r}, but the parameters are {shown}.")
        return found


def first_names(names: Sequence[str], most: int = 20) -> str:
    """The first few names, for a message."""
    shown = ", ".join(names[:most])
    if len(names) <= most:
        return shown
    return f"{shown}, and {len(names) - most:,} more"


def _can_stack(x: PyTree) -> bool:
    if type(x) is not tuple or not all(hasattr(part, "shape") for part in x):
        return False
    return len({part.shape for part in x}) == 1


def read_start(
    start: PyTree, function: Callable[..., Any] | None, name: str = "start", batched: bool = False
) -> tuple[Parameters, np.ndarray]:
    """The parameters, and their values as a vector (a row for each fit if `batched`)."""
    leaves: list[np.ndarray] = []
    tree = _describe(start, name, leaves, int(batched))
    size = sum(math.prod(leaf.shape[batched:]) for leaf in leaves)
    if not 0 < size <= MAX_PARAMETERS:
        raise ValueError(f"{name} has {size} parameters; it needs from 1 to {MAX_PARAMETERS:,}.")
    if batched and len({leaf.shape[:1] for leaf in leaves}) > 1:
        raise ValueError(f"{name} is in per_fit, so each part needs the fits on its first axis.")
    xp = namespace(*leaves) if batched else np
    vector = xp.concatenate([leaf.reshape(*leaf.shape[:batched], -1) for leaf in leaves], axis=-1)
    parameters = _name(tree, signature_of(function))
    if not batched and not np.isfinite(vector).all():
        bad = parameters.names[int(np.argmin(np.isfinite(vector)))]
        raise ValueError(f"{name} is not finite for {bad}. Give it a finite value.")
    return parameters, vector


def read_values(
    values: PyTree, function: Callable[..., Any], parameters: Parameters, name: str
) -> np.ndarray:
    """Other values of `parameters`, given like `start`, as a vector in the order of `start`."""
    own, vector = read_start(values, function, name)
    if own.arguments and set(own.arguments) == set(parameters.names):
        own = own.called(spread=True)
    if set(own.names) != set(parameters.names):
        raise ValueError(
            f"{name} has the parameters {own.names}, but start has {parameters.names}."
        )
    return vector[[own.names.index(each) for each in parameters.names]]


def read_traced(
    theta: PyTree, function: Callable[..., Any], name: str
) -> tuple[Parameters, jax.Array]:
    """As `read_start`, for values that may be traced."""

    def plain(value: object) -> Any:
        value = by_name(value, name)
        if isinstance(value, Mapping):
            return {key: plain(part) for key, part in value.items()}
        check_unitless(value, name)
        _check_unconstrained(value, name)
        return value

    def blank(value: object) -> Any:
        if isinstance(value, dict):
            return {key: blank(part) for key, part in value.items()}
        return jax.tree.map(lambda leaf: np.zeros(np.shape(leaf)), value)

    theta = plain(theta)
    parameters, _ = read_start(blank(theta), function, name)
    positions = parameters.unpack(np.arange(len(parameters.names)))
    order = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(positions)])
    values = jnp.concatenate([jnp.ravel(jnp.array(leaf, float)) for leaf in jax.tree.leaves(theta)])
    return parameters, values[np.argsort(order)]


def _describe(value: object, name: str, leaves: list[np.ndarray], lead: int) -> Node:
    value = by_name(value, name)
    if isinstance(value, Mapping):
        children = [
            _describe(part, f"{name}[{key!r}]", leaves, lead) for key, part in value.items()
        ]
        return Node("dict", keys=tuple(value), children=tuple(children))
    check_unitless(value, name)
    _check_unconstrained(value, name)
    plain = type(value) in (list, tuple)
    is_array = is_rectangular(value, bool(lead)) if plain else jax.tree_util.all_leaves([value])
    if value is None or is_array:
        stays = lead and on_device(value) and value.dtype.kind == "f"
        leaves.append(value if stays else as_array(value, name))
        return Node("array", leaves[-1].shape[lead:])
    parts, treedef = jax.tree.flatten_with_path(value, is_leaf=lambda part: part is not value)
    children = [_describe(part, name, leaves, lead) for _, part in parts]
    if plain:
        return Node(type(value).__name__, (), tuple(range(len(parts))), tuple(children))
    keys = tuple(jax.tree_util.keystr(path, simple=True) for path, _ in parts)
    return Node("object", (), keys, tuple(children), treedef)


def _check_unconstrained(value: object, name: str) -> None:
    """Refuse lmfit's and astropy's parameters where to take just their values would drop something."""
    for element in elements(value):
        if hasattr(element, "vary") and hasattr(element, "expr"):
            held, tied, limits = not element.vary, element.expr, (element.min, element.max)
        elif hasattr(type(element), "tied"):
            held, tied, limits = element.fixed, element.tied, element.bounds
        else:
            continue
        if tied:
            fault, remedy = "tied to others", "compute it in the model"
        elif held:
            fault, remedy = "fixed (vary=False)", f"fixed=[{element.name!r}]"
        elif any(limit is not None and np.isfinite(limit) for limit in limits):
            fault, remedy = "bounded (min, max)", f"bounds={{{element.name!r}: {limits}}}"
        else:
            continue
        raise ValueError(
            f"{name} is {fault}, but jaxcal reads no other library's constraints. Pass plain numbers, "
            f"as from lmfit's params.valuesdict(), and state each constraint apart: {remedy}."
        )


class _Signature(NamedTuple):
    positional: tuple[str, ...] = ()  # after x
    required: int = 0
    keyword_only: tuple[str, ...] = ()
    starred: str | None = None


_SIGNATURES: BoundedCache[_Signature] = BoundedCache()


def signature_of(function: Callable[..., Any] | None) -> _Signature:
    function = getattr(function, "__wrapped__", function)
    if function is None:
        return _Signature()
    if not callable(function):
        raise TypeError(f"The model must be a function, not {type(function).__name__}.")
    if not isinstance(function, types.FunctionType) or function.__dict__:
        return _read_signature(function)
    key = function.__code__, len(function.__defaults__ or ())
    return _SIGNATURES.get(key, lambda: _read_signature(function))


def _read_signature(function: Callable[..., Any]) -> _Signature:
    arguments = list(inspect.signature(function).parameters.values())
    positional = [p for p in arguments if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    starred = next((p.name for p in arguments if p.kind is p.VAR_POSITIONAL), None)
    return _Signature(
        tuple(p.name for p in positional[1:]),
        sum(p.default is p.empty for p in positional[1:]),
        tuple(p.name for p in arguments if p.kind is p.KEYWORD_ONLY),
        starred if positional else None,
    )


@functools.lru_cache(maxsize=256)
def _name(tree: Node, signature: _Signature) -> Parameters:
    """Name the parameters and choose how to pass them, from `start` and the model's signature."""
    arguments, required = signature.positional, signature.required
    names = tuple(_paths(tree, ""))
    call = "theta"
    spread = required > 1 or (required == 0 and len(arguments) > 1)
    if tree.kind == "dict":
        known = set(tree.keys) <= {*arguments, *signature.keyword_only}
        if known and set(arguments[:required]) <= set(tree.keys):
            call = "keywords"
        elif spread:
            raise ValueError(
                f"The model takes the parameters {', '.join(arguments)}, but start has the keys "
                f"{', '.join(map(str, tree.keys))}. Make them agree."
            )
    elif spread or signature.starred:
        parts = tree.children
        if tree.shape:  # one part for each row of an array
            parts = (Node("array", tree.shape[1:]),) * tree.shape[0]
        if len(parts) < required or (len(parts) > len(arguments) and not signature.starred):
            raise ValueError(
                f"The model takes {len(arguments)} parameters ({', '.join(arguments)}), but start "
                f"has {len(parts) or 1}. Give one value for each."
            )
        if parts:
            labels = [*arguments, *(f"{signature.starred}[{i}]" for i in range(len(parts)))]
            pairs = zip(parts, labels, strict=False)
            names = tuple(name for part, label in pairs for name in _paths(part, label))
            call = "positions"
    elif tree == Node("array") and arguments and arguments[0] not in VECTOR_NAMES:
        names = arguments[:1]
    if len(set(names)) < len(names):
        raise ValueError(f"Two parameters have the same name, among {', '.join(names)}.")
    is_ambiguous = call == "theta" and len(tree.shape) == 1 and 1 < len(names) <= len(arguments)
    spread_names = arguments[: len(names)] if is_ambiguous else ()
    return Parameters(tree, names, call, tuple(range(len(names))), spread_names)


def _paths(node: Node, prefix: str) -> Iterator[str]:
    if node.kind == "array":
        for index in np.ndindex(node.shape):
            yield (prefix or "theta") + (f"[{','.join(map(str, index))}]" if index else "")
    for key, child in zip(node.keys, node.children, strict=True):
        if node.kind in ("list", "tuple"):
            yield from _paths(child, f"{prefix or 'theta'}[{key}]")
        else:
            yield from _paths(child, f"{prefix}.{key}" if prefix else str(key))
