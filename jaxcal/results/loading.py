"""Reading a saved result, or the finished part of a checkpoint."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import scipy

from jaxcal.core.parameters import Node, Parameters
from jaxcal.core.status import Status
from jaxcal.numerics.namespace import PyTree
from jaxcal.results.calibration import Calibration
from jaxcal.results.comparison import CalibrationComparison, FitComparison
from jaxcal.results.fit import Fit
from jaxcal.results.fits import Fits
from jaxcal.results.grid import StudyGrid
from jaxcal.results.prediction import Prediction
from jaxcal.results.presentation import Presentable, attach, restore
from jaxcal.results.regression import RegressionCalibration
from jaxcal.results.study import SETUP, Predicted, Setup, Study
from jaxcal.storage import checkpoint
from jaxcal.storage.archive import Record, damaged
from jaxcal.storage.checkpoint import Cell, Progress
from jaxcal.storage.code import Code

_TYPES = Fit, Fits, Calibration, Study, StudyGrid, Prediction, FitComparison, CalibrationComparison


def load(
    path: str | os.PathLike[str],
    model: Callable[..., Any] | None = None,
    *,
    weights: Callable[[Any], Any] | None = None,
    family: object = None,
    inputs: Any = None,
    contrast: Any = None,
    start: PyTree = None,
    x: PyTree = None,
) -> Any:
    """Read a result that `save` wrote, or the finished part of a checkpoint. Nothing in it is run.

    Estimates, errors, Wald intervals, `derive` and the report need only the file. A file holds no
    code, so the other arguments bring that back. Each is checked against the stored result.

    Args:
        path: The file.
        model: The model or simulator, for `predict`, profiles, bootstraps and the like. The result
            of `fit_linear` needs none.
        weights: The function of the fitted values, if the fit had one.
        family: The fit's family, if it is your own.
        inputs: The calibration's `inputs`, if they hold a sampler or a distribution that is not
            one of SciPy's.
        contrast: The calibration's contrast, if it is `Moments` or your own.
        start: The original `start`, if it is built of your own classes. Only its structure is used.
        x: Likewise, the original `x`.

    Raises:
        ValueError: If the file is damaged or of a newer format, or if the code that is given does
            not reproduce the result.

    Examples:
        >>> import pathlib, tempfile, jaxcal as jc
        >>> fit = jc.fit_linear([[1, 0], [1, 1], [1, 2], [1, 3]], [1.1, 2.9, 5.1, 6.9])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fit.save(pathlib.Path(folder, "line.jaxcal"))
        ...     jc.load(pathlib.Path(folder, "line.jaxcal")).theta.round(2)
        array([1.06, 1.96])
    """
    with Path(path).open("rb") as file:
        archives = checkpoint.read_archives(path, file)
    progress = checkpoint.read_progress(path, archives)
    header, arrays = archives[0]
    try:
        result = _finished(progress) if progress else restore(_type_of(header), header, arrays)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise damaged(path) from error
    return attach(result, Code(model, weights, family, inputs, contrast, start, x))


def _type_of(header: Record) -> type[Presentable]:
    if header["kind"] == "calibration" and header["result"]["contrast"]["kind"] == "regression":
        return RegressionCalibration
    return {kind._kind: kind for kind in _TYPES}[header["kind"]]


def _finished(progress: Progress) -> Study | StudyGrid:
    studies = {}
    for labels, cell in progress.cells.items():
        setup = _setup_of_format_1(cell) if cell.setup is None else SETUP.read(cell.setup)
        studies[labels] = setup.study({name: np.array(rows) for name, rows in cell.rows.items()})
    return StudyGrid(progress.varied, studies) if progress.varied else studies[()]


def _setup_of_format_1(cell: Cell) -> Setup:
    """It has the settings alone, which lack the structure of `start` and the kinds of prediction."""
    settings = {name: json.loads(text) for name, text in cell.settings.items()}
    names = tuple(settings["names"])
    if all(re.fullmatch(r"theta\[\d+\]", name) for name in names):
        tree = Node("array", (len(names),))
    elif len(names) == 1:
        tree = Node("array")
    else:
        tree = Node("dict", keys=names, children=(Node("array"),) * len(names))
    m = settings["m"] or max(100_000, 20 * settings["n"][0] if settings["n"] else 0)
    predictions = []
    for i, (name, truth) in enumerate(settings["predict"]):
        truth = None if truth is None else np.array(truth, float)
        converged = cell.rows["status"] == Status.CONVERGED
        values, errors = cell.rows[f"value{i}"][converged], cell.rows[f"stderr{i}"][converged]
        in_logits = _is_in_logits(values, errors, truth)
        if in_logits is None:
            name += " (in logits, if it is a probability)"
            truth = None
        predictions.append(Predicted(name, truth, bool(in_logits), int(m)))
    return Setup(
        parameters=Parameters(tree, names, "theta", tuple(settings["fixed"])),
        truth=None if settings["truth"] is None else np.array(settings["truth"], float),
        start=np.array(settings["start"], float),
        bounds=settings["bounds"] and tuple(np.array(settings["bounds"], float)),
        level=settings["level"],
        predictions=tuple(predictions),
    )


def _is_in_logits(values: np.ndarray, errors: np.ndarray, truth: np.ndarray | None) -> bool | None:
    """Whether the values lie round the truth's logit or round the truth. None if that is unclear."""
    if truth is None or not len(values):
        return None
    if ((truth < 0) | (truth > 1)).any():
        return False
    centre, reach = np.median(values, axis=0), 3 * np.median(errors, axis=0)
    as_logit = bool((np.abs(centre - scipy.special.logit(truth)) <= reach).all())
    as_it_is = bool((np.abs(centre - truth) <= reach).all())
    return as_logit if as_logit != as_it_is else None
