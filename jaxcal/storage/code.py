"""Giving the parts of a loaded or unpickled result their code back."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from jaxcal.core.arrays import as_tree
from jaxcal.core.model import Model
from jaxcal.core.parameters import Node, Parameters, first_names, read_start
from jaxcal.fitting.families.custom import Custom
from jaxcal.fitting.problem import AnyFit, LeastSquares
from jaxcal.numerics.namespace import PyTree
from jaxcal.runtime.fingerprint import KeyedCode

_ADVICE = {
    "model": "Pass the one that it was estimated with, and restore any values that it reads. If "
    "start or x were built of your own classes, pass them too, as start= and x=.",
    "simulator, with these inputs,": "Pass those that it was calibrated with, and restore any "
    "values that they read. If start or inputs were built of your own classes, pass them too. A "
    "release of SciPy or JAX that draws other random numbers has this effect as well.",
}


class Code(NamedTuple):
    """What a file cannot hold: the arguments of `load`."""

    model: Callable[..., Any] | None = None
    weights: Callable[[Any], Any] | None = None
    family: Any = None
    inputs: Any = None
    contrast: Any = None
    start: PyTree = None
    x: PyTree = None


def code_of_least_squares(problem: LeastSquares) -> dict[str, Any]:
    """The parts of `Code`, other than the model and `start`, that the problem has a use for."""
    code = {"x": if_of_own_classes(problem.x)}
    if (own := problem.family.code) is not None:
        code["weights" if problem.family.law is None else "family"] = own.code
    return code


def least_squares_with(problem: AnyFit, code: Code) -> AnyFit:
    """The problem with the user's code and classes. Its model is not yet bound or checked."""
    family = problem.family
    if code.weights is not None:
        if not callable(code.weights):
            raise TypeError("weights must be the function of the fitted values that the fit had.")
        weights = replace(family.weights, function=KeyedCode(code.weights, None))
        family = replace(family, weights=weights).rebound(problem.y, problem.model.dtype)
    if code.family is not None:
        law = Custom.of(code.family, problem.y, problem.model.dtype)
        family = replace(family, law=law)
    x = in_classes_of(code.x, problem.x)
    return replace(problem, model=model_with(problem.model, code), x=x, family=family)


def model_with(model: Model, code: Code) -> Model:
    function = code.model if model.function is None else model.function
    return replace(model, function=function, parameters=restructured(model.parameters, code.start))


def restructured(parameters: Parameters, start: PyTree, by_name: bool = False) -> Parameters:
    """`parameters` in the user's own classes, which `start` shows."""
    if start is None:
        return parameters
    for batched in (False, True):
        with contextlib.suppress(ValueError):
            own = read_start(start, None, batched=batched)[0]
            tree = own.tree
            if _layout(tree) == _layout(parameters.tree):
                return replace(parameters, tree=tree)
            # A checkpoint of format 1 has the names alone, in the order of `start`.
            keys = parameters.tree.keys or parameters.names
            as_vector = tree == Node("array", (len(parameters.names),))
            if by_name and keys == parameters.names and (as_vector or own.names == keys):
                return replace(parameters, tree=tree)
    raise ValueError(
        f"start must have the structure and order of the original, whose parameters are "
        f"{first_names(parameters.names)}."
    )


def _layout(node: Node) -> Any:
    return node.kind, node.shape, list(map(str, node.keys)), list(map(_layout, node.children))


def in_classes_of(given: object, stored: PyTree) -> PyTree:
    if given is None:
        return stored
    structure: Any = jax.tree.structure(as_tree(given, "x"))
    leaves = jax.tree.leaves(stored)
    if structure.num_leaves != len(leaves):
        raise ValueError(
            f"x has {structure.num_leaves} arrays, but the original had {len(leaves)}."
        )
    return structure.unflatten(leaves)


def if_of_own_classes(tree: PyTree) -> PyTree:
    """`tree`, or None where a record holds its structure."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: type(part) not in (dict, list, tuple))
    return None if jax.tree_util.all_leaves([p for p in parts if p is not None]) else tree


def own_start(parameters: Parameters) -> PyTree:
    """A `start` of the user's own classes, or None where a record holds its structure."""
    return if_of_own_classes(parameters.unpack(np.zeros(len(parameters.names))))


@contextlib.contextmanager
def reproducing(subject: str) -> Iterator[None]:
    """Other code may fail on this result's inputs as well as differ, and both mean the same."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        advice = _ADVICE.get(subject, "Pass the one that it was estimated with.")
        raise ValueError(f"This {subject} does not reproduce the saved result. {advice}") from error


def dumps(value: object) -> bytes | None:
    try:
        return cloudpickle.dumps(value)
    except Exception:  # such as a model that holds a lock or an open file
        return None


def loads(content: bytes | None) -> Any:
    try:
        return content and pickle.loads(content)
    except Exception:  # such as a model whose module this process lacks
        return None
