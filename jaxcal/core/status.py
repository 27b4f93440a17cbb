"""How a solve can end, what to do about it, and the errors and warnings that say so."""

from __future__ import annotations

import enum
import inspect
import os
import warnings
from typing import Any


class Status(enum.IntEnum):
    """How a solve ended. Batches and `solver` return these as integers; 0 is success."""

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NOT_FINITE = 3
    TOO_FEW_POINTS = 4
    BAD_DATA = 5
    BAD_WEIGHTS = 6
    DIVERGED = 7

    @property
    def message(self) -> str:
        """What happened, and what to try."""
        return _MESSAGES[self]

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


_MESSAGES = {
    Status.CONVERGED: "The solver reached a stationary point.",
    Status.MAX_STEPS: (
        "The solver ran out of steps. The start may be poor. Try a better start, starts=20, bounds, "
        "or a larger max_steps."
    ),
    Status.STALLED: (
        "No step improves the objective, yet its slope is not zero. The model may have a "
        "jump or numerical noise here, or stop being finite just beyond this point. Try another "
        "start or starts=20, add bounds, smooth the model, or tighten its own tolerances."
    ),
    Status.NOT_FINITE: (
        "The objective or its derivative is not finite at the start. Choose a start where the "
        "model is defined and does not overflow."
    ),
    Status.TOO_FEW_POINTS: (
        "There are fewer usable observations than free parameters. Add data, or hold some "
        "parameters with fixed=."
    ),
    Status.BAD_DATA: (
        "The data are not finite, or cannot serve this family or contrast, or are all censored. "
        'For missing values, pass nan_policy="omit".'
    ),
    Status.BAD_WEIGHTS: (
        "The weights that follow from the fit are negative or not finite. Check the weights "
        "function at the fitted values, and that no noise group is fitted exactly."
    ),
    Status.DIVERGED: (
        "The objective goes on falling, ever more slowly, as a parameter grows without limit. The "
        "data may hold no signal, or follow a limiting case of the model, such as a straight line "
        "for a decay. Use the simpler model, add bounds, or try another start or starts=20."
    ),
}


class ConvergenceError(RuntimeError):
    """A single estimate did not converge. `result` holds the last point."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class JaxcalWarning(UserWarning):
    """The base of every warning that jaxcal gives."""


class IdentifiabilityWarning(JaxcalWarning):
    """The data do not determine a parameter, or its error."""


class ConvergenceWarning(JaxcalWarning):
    """Some members of a batch, study, profile or bootstrap did not converge."""


class MisfitWarning(JaxcalWarning):
    """The calibrated simulator clearly fails to reproduce the data."""


class OutOfReachWarning(JaxcalWarning):
    """Some observations lie far beyond anything that the calibrated simulator produces."""


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = _PACKAGE + "examples"


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the user's line, however deep in the package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None:
        file = frame.f_code.co_filename
        inside = file.startswith(_PACKAGE) and not file.startswith(_EXAMPLES)
        if not inside and frame.f_globals.get("__name__") not in ("contextlib", "functools"):
            break
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
