"""Results between processes: the record that a file would hold, and the code that can travel.

Unpickling computes nothing, since a pool does it on a thread where a fault ends all its work. The
model is checked against the result when it is first needed.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import jax
import numpy as np

from jaxcal.contrasts import Regression
from jaxcal.fitting.problem import LeastSquares
from jaxcal.results import storage
from jaxcal.results.calibration import Calibration
from jaxcal.results.grid import StudyGrid
from jaxcal.results.presentation import Presentable
from jaxcal.results.storage.problems import AbsentContrast, write_contrast
from jaxcal.results.storage.reattach import Code, reattached
from jaxcal.storage.archive import FORMAT_VERSION, Record

_NO_CODE = Code(*[None] * len(Code._fields))


def reduced(result: Presentable) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if isinstance(result, StudyGrid):
        return _grid, (result.varied, dict(result.cells), _dumps(result._values))
    header, arrays = storage.recorded(result)
    code = {name: _dumps(part) for name, part in _code_of(result).items() if part is not None}
    return _restored, ({"version": FORMAT_VERSION, **header}, arrays, code)


def attach_code(result: Presentable, code: dict[str, Any]) -> None:
    """Give an unpickled result the code that came with it, in place."""
    vars(result).update(vars(reattached(result, _NO_CODE._replace(**code))))


def _grid(varied: tuple[str, ...], cells: dict[Any, Any], values: bytes | None) -> StudyGrid:
    return StudyGrid(varied, cells, _loads(values))


def _restored(header: Record, arrays: dict[str, np.ndarray], code: dict[str, bytes | None]) -> Any:
    parts = {name: _loads(content) for name, content in code.items()}
    later = {name: parts.pop(name, None) for name in ("model", "weights")}
    result = reattached(storage.from_record(header, arrays), _NO_CODE._replace(**parts))
    if any(part is not None for part in later.values()):
        vars(result)["_unattached"] = later
    return result


def _code_of(result: Any) -> dict[str, Any]:
    """The arguments that `load` would need, to give back all of `result`."""
    code, problem = {}, getattr(result, "_problem", None)
    if parameters := getattr(result, "_parameters", None):
        code["start"] = _if_of_own_classes(parameters.unpack(np.zeros(len(parameters.names))))
    if problem is not None:
        code["model"] = problem.model.function
    if isinstance(problem, LeastSquares):
        weights = problem.noise.form.function
        code |= {"weights": weights and weights.code, "x": _if_of_own_classes(problem.x)}
    if isinstance(result, Calibration):
        inputs, contrast = result._inputs, result.contrast
        code["inputs"] = inputs.sampler or inputs.tree
        if not isinstance(contrast, Regression | AbsentContrast):
            code["contrast"] = contrast if write_contrast(contrast)["kind"] == "code" else None
    return code | vars(result).get("_unattached", {})


def _if_of_own_classes(tree: Any) -> Any:
    """`tree`, or None where a record holds its structure."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: type(part) not in (dict, list, tuple))
    return None if jax.tree_util.all_leaves([p for p in parts if p is not None]) else tree


def _dumps(value: Any) -> bytes | None:
    try:
        return cloudpickle.dumps(value)
    except Exception:  # such as a model that holds a lock or an open file
        return None


def _loads(content: bytes | None) -> Any:
    try:
        return content and pickle.loads(content)
    except Exception:  # such as a model whose module this process lacks
        return None
