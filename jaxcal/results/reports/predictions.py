"""The report of a prediction."""

from __future__ import annotations

import numpy as np

from jaxcal.results.prediction import Prediction
from jaxcal.views.tables import Column, Report, Table, measured


def of_prediction(prediction: Prediction) -> Report:
    shape = np.shape(prediction.value)
    value, stderr, low, high = flat_parts(prediction)
    notes = np.where(np.isinf(stderr), np.array("not determined", object), np.array("", object))
    columns = [
        *measured("value", value, stderr, low, high, prediction.level),
        Column("note", notes, form=""),
    ]
    facts = []
    if prediction.truth is not None:
        facts = [
            ("truth", ", ".join(f"{v:.12g}" for v in np.ravel(prediction.truth))),
            ("coverage", ", ".join(f"{v:.1%}" for v in np.ravel(prediction.coverage))),
        ]
    labels = list(np.ndindex(shape)) if len(shape) > 1 else range(len(value))
    title = "Prediction" + f" of shape {shape}" * bool(shape)
    return Report(title, [Table("", labels, columns)], facts)


def flat_parts(prediction: Prediction) -> list[np.ndarray]:
    parts = prediction.value, prediction.stderr, prediction.low, prediction.high
    return [part.ravel() for part in np.broadcast_arrays(*parts)]
