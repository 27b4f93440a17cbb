"""Studies and grids from their checkpoints."""

from __future__ import annotations

import json
import re

import numpy as np
import scipy

from jaxcal.core.parameters import Node, Parameters
from jaxcal.core.status import Status
from jaxcal.results.grid import StudyGrid
from jaxcal.results.study import Predicted, Setup, Study
from jaxcal.storage.checkpoint import Cell, Progress
from jaxcal.storage.fields import Codec, fields
from jaxcal.storage.values import PARAMETERS

SETUP = fields(
    Setup,
    parameters=PARAMETERS,
    **{name: name for name in ("truth", "start", "bounds", "level")},
    predictions=Codec(list, lambda record: tuple(Predicted(*part) for part in record)),
)


def finished_part(progress: Progress) -> Study | StudyGrid:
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
    as_logit, as_it_is = (
        bool((np.abs(centre - target) <= reach).all())
        for target in (scipy.special.logit(truth), truth)
    )
    return as_logit if as_logit != as_it_is else None
