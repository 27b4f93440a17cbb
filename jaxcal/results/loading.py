"""Reading a saved result, or the finished part of a checkpoint."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxcal.results.calibration import Calibration
from jaxcal.results.checkpoints import finished_part
from jaxcal.results.comparison import CalibrationComparison, FitComparison
from jaxcal.results.fit import Fit
from jaxcal.results.fits import Fits
from jaxcal.results.grid import StudyGrid
from jaxcal.results.prediction import Prediction
from jaxcal.results.presentation import Presentable, attach, restore
from jaxcal.results.regression import RegressionCalibration
from jaxcal.results.study import Study
from jaxcal.storage import checkpoint
from jaxcal.storage.archive import Record, damaged
from jaxcal.storage.code import Code

_TYPES = Fit, Fits, Calibration, Study, StudyGrid, Prediction, FitComparison, CalibrationComparison


def load(
    path: str | os.PathLike[str],
    model: Callable[..., Any] | None = None,
    *,
    weights: Callable[[Any], Any] | None = None,
    family: Any = None,
    inputs: Any = None,
    contrast: Any = None,
    start: Any = None,
    x: Any = None,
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
        result = finished_part(progress) if progress else restore(_type_of(header), header, arrays)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise damaged(path) from error
    return attach(result, Code(model, weights, family, inputs, contrast, start, x))


def _type_of(header: Record) -> type[Presentable]:
    if header["kind"] == "calibration" and header["result"]["contrast"]["kind"] == "regression":
        return RegressionCalibration
    return {kind._kind: kind for kind in _TYPES}[header["kind"]]
