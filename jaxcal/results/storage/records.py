"""The record of each type of result."""

from __future__ import annotations

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcal.contrasts import Regression
from jaxcal.fitting.rows import Rows
from jaxcal.results.calibration import Calibration
from jaxcal.results.comparison import CalibrationComparison, FitComparison
from jaxcal.results.fit import Fit
from jaxcal.results.fits import Fits
from jaxcal.results.grid import StudyGrid
from jaxcal.results.prediction import Prediction
from jaxcal.results.storage import laws, problems, values
from jaxcal.results.storage.problems import CONTRAST_SOLUTION, FIT_SOLUTION, Fields
from jaxcal.results.study import Study
from jaxcal.runtime.columns import Lazy, check_alive
from jaxcal.simulation.check import FitCheck
from jaxcal.storage.archive import Record

_PREDICTION = Fields(
    Prediction, value="value", stderr="stderr", low="low", high="high", level="level", truth="truth"
)
_CHECK = Fields(
    FitCheck,
    distance="distance",
    pvalue="pvalue",
    out_of_reach="out_of_reach",
    ranks="ranks",
    outputs="outputs",
)
_STUDY = Fields(
    Study,
    theta="_theta",
    stderr="_stderr",
    low="_low",
    high="_high",
    truth="_truth",
    level="level",
    status="status",
)
_FIT_COMPARISON = Fields(
    FitComparison,
    labels="labels",
    dof="dof",
    rss="rss",
    aic="aic",
    bic="bic",
    f_statistic="f_statistic",
    pvalue="pvalue",
)
_CALIBRATION_COMPARISON = Fields(
    CalibrationComparison,
    labels="labels",
    contrasts="contrasts",
    risks="risks",
    y="_y",
    outputs="_outputs",
)


def _write_fitted(result: Fit | Fits, lost: np.ndarray | None) -> Record:
    return {
        "problem": problems.write_least_squares(result._problem),
        "solution": FIT_SOLUTION.write(result._solution),
        "max_steps": result._max_steps,
        "group_labels": values.write_label(result.groups),
        "lost": lost,
    }


def _read_fitted(record: Record, detailed: bool) -> dict[str, Any]:
    return {
        "_problem": problems.read_least_squares(record["problem"], detailed),
        "_solution": FIT_SOLUTION.read(record["solution"]),
        "_max_steps": record["max_steps"],
        "groups": values.read_label(record["group_labels"]),
    }


def _write_fit(fit: Fit) -> Record:
    return _write_fitted(fit, fit._lost)


def _read_fit(record: Record) -> Fit:
    return Fit(**_read_fitted(record, detailed=True), _lost=record["lost"])


def _write_fits(fits: Fits) -> Record:
    rows = fits._rows
    check_alive((rows.ys, rows.own))
    own = {name: jax.tree.map(np.asarray, part) for name, part in rows.own.items()}
    return {
        **_write_fitted(fits, rows.lost),
        "stderr": fits._free_stderr,
        "ys": np.asarray(rows.ys),
        "mask": np.ma.getmaskarray(rows.ys) if np.ma.isMaskedArray(rows.ys) else None,
        "nan_policy": rows.nan_policy,
        "per_fit": {name: values.write_tree(own.get(name)) for name in _PER_FIT},
    }


_PER_FIT = ("x", "start", "noise")


def _read_fits(record: Record) -> Fits:
    parts, ys, mask = _read_fitted(record, detailed=False), record["ys"], record["mask"]
    parts["_solution"] = Lazy(parts["_solution"])
    own = {name: record["per_fit"][name] for name in _PER_FIT}
    rows = Rows(
        problem=parts["_problem"],
        ys=ys if mask is None else np.ma.masked_array(ys, mask),
        own={name: values.read_tree(part) for name, part in own.items() if part is not None},
        lost=record["lost"],
        nan_policy=record["nan_policy"],
    )
    return Fits(**parts, _rows=rows, _errors=record["stderr"])


def _write_calibration(result: Calibration) -> Record:
    if isinstance(result.contrast, Regression):
        contrast, problem = {"kind": "regression"}, problems.write_least_squares(result._problem)
        solution = FIT_SOLUTION.write(result._solution)
    else:
        contrast = problems.write_contrast(result.contrast)
        problem = problems.write_contrast_problem(result._problem)
        solution = CONTRAST_SOLUTION.write(result._solution)
    return {
        "contrast": contrast,
        "problem": problem,
        "solution": solution,
        "max_steps": result._max_steps,
        "simulation": problems.write_simulation(result._simulation),
        "inputs": laws.write_inputs(result._inputs),
        "tabulated": result._inputs.tabulated,
        "check": _CHECK.write(result.check),
    }


def _read_calibration(record: Record) -> Calibration:
    simulation = problems.read_simulation(record["simulation"])
    problem: Any
    contrast: Any
    if record["contrast"]["kind"] == "regression":
        problem, solution = problems.read_least_squares(record["problem"]), FIT_SOLUTION
        contrast = Regression(problem.x)
    else:
        contrast, solution = problems.read_contrast(record["contrast"]), CONTRAST_SOLUTION
        problem = problems.read_contrast_problem(record["problem"], simulation, contrast)
    return Calibration(
        _problem=problem,
        _solution=solution.read(record["solution"]),
        _max_steps=record["max_steps"],
        contrast=contrast,
        check=_CHECK.read(record["check"]),
        _simulation=simulation,
        _inputs=laws.read_inputs(record["inputs"], record["tabulated"]),
    )


def _write_study(study: Study) -> Record:
    return {
        **(_STUDY.write(study) or {}),
        "parameters": values.write_parameters(study._parameters),
        "predictions": [[name, _PREDICTION.write(p)] for name, p in study.predictions.items()],
    }


def _read_study(record: Record) -> Study:
    predictions = {name: _PREDICTION.read(part) for name, part in record["predictions"]}
    return _STUDY.read(
        record,
        _parameters=values.read_parameters(record["parameters"]),
        predictions=types.MappingProxyType(predictions),
    )


def _write_grid(grid: StudyGrid) -> Record:
    cells = [[labels, _write_study(study)] for labels, study in grid.cells.items()]
    return {"varied": grid.varied, "cells": cells}


def _read_grid(record: Record) -> StudyGrid:
    cells = {labels: _read_study(study) for labels, study in record["cells"]}
    return StudyGrid(record["varied"], cells)


class Kind(NamedTuple):
    type: type
    write: Callable[[Any], Record | None]
    read: Callable[[Record], Any]


KINDS = {
    "fit": Kind(Fit, _write_fit, _read_fit),
    "fits": Kind(Fits, _write_fits, _read_fits),
    "calibration": Kind(Calibration, _write_calibration, _read_calibration),
    "study": Kind(Study, _write_study, _read_study),
    "study_grid": Kind(StudyGrid, _write_grid, _read_grid),
    "prediction": Kind(Prediction, _PREDICTION.write, _PREDICTION.read),
    "fit_comparison": Kind(FitComparison, _FIT_COMPARISON.write, _FIT_COMPARISON.read),
    "calibration_comparison": Kind(
        CalibrationComparison, _CALIBRATION_COMPARISON.write, _CALIBRATION_COMPARISON.read
    ),
}
