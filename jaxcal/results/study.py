"""The result of a simulation study."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from jaxcal.core.arrays import read_only
from jaxcal.core.parameters import Parameters
from jaxcal.core.status import Status
from jaxcal.inference.wald import inside, wald_interval
from jaxcal.numerics.namespace import PyTree
from jaxcal.results.prediction import SUMMARY, Prediction, share_covering
from jaxcal.results.presentation import Presentable
from jaxcal.simulation.features import from_logits
from jaxcal.storage.code import Code, own_start, restructured
from jaxcal.storage.fields import Codec, fields, pairs
from jaxcal.storage.values import PARAMETERS
from jaxcal.views.studies import Figures, Outcomes, figures_of_each, study_report
from jaxcal.views.tables import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(Presentable):
    """Many estimates, each from its own simulated data, on the first axis of every array.

    A replication that failed has NaN for its estimate and errors. It counts as not covering, and
    is left out of `bias` and `rmse`. Those three are None where there is no `truth`. An infinite
    error does not cover either, and is counted in `undetermined`.

    Attributes:
        level: The level of the intervals.
        status: How each replication ended, as integers that compare with `jc.Status`.
        predictions: For each name in `predict=`, every replication's `Prediction`.
    """

    _parameters: Parameters
    _theta: np.ndarray
    _stderr: np.ndarray
    _low: np.ndarray
    _high: np.ndarray
    _truth: np.ndarray | None
    level: float
    status: np.ndarray
    predictions: Mapping[str, Prediction]

    _kind = "study"
    _stored = fields(
        dict,
        "level",
        "status",
        **{name: f"_{name}" for name in ("theta", "stderr", "low", "high", "truth")},
        parameters=("_parameters", PARAMETERS),
        predictions=pairs(fields(Prediction, *SUMMARY)),
    )

    def __post_init__(self) -> None:
        for name in ("_theta", "_stderr", "_low", "_high", "status"):
            object.__setattr__(self, name, read_only(getattr(self, name)))

    def __len__(self) -> int:
        return len(self.status)

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters' names."""
        return self._parameters.names

    @property
    def theta(self) -> PyTree:
        """Each replication's estimate."""
        return self._parameters.unpack(self._theta)

    @property
    def stderr(self) -> PyTree:
        """Each replication's standard errors."""
        return self._parameters.unpack(self._stderr)

    @property
    def truth(self) -> PyTree:
        """What the estimates are judged against."""
        return self._shaped(self._truth)

    @property
    def converged(self) -> np.ndarray:
        """Whether each replication converged."""
        return self.status == Status.CONVERGED

    @property
    def failures(self) -> int:
        """The number of replications that did not converge."""
        return int(np.sum(~self.converged))

    @property
    def undetermined(self) -> PyTree:
        """The number of replications whose error is infinite, shaped like `start`."""
        return self._shaped(np.isinf(self._stderr).sum(axis=0))

    @property
    def coverage(self) -> PyTree:
        """The share of replications whose Wald interval holds the truth, shaped like `truth`."""
        return self._shaped(self._coverage)

    @property
    def coverage_stderr(self) -> PyTree:
        """The Monte Carlo error of `coverage`."""
        share = self._coverage
        return self._shaped(None if share is None else np.sqrt(share * (1 - share) / len(self)))

    @property
    def bias(self) -> PyTree:
        """The mean error of the estimates, shaped like `truth`."""
        return self._shaped(self._mean_error(1))

    @property
    def rmse(self) -> PyTree:
        """The root mean square error of the estimates, shaped like `truth`."""
        squares = self._mean_error(2)
        return self._shaped(None if squares is None else np.sqrt(squares))

    def interval(self) -> tuple[PyTree, PyTree]:
        """Each replication's Wald interval `(low, high)`, at `level`."""
        return self._parameters.unpack(self._low), self._parameters.unpack(self._high)

    @property
    def _coverage(self) -> np.ndarray | None:
        if self._truth is None:
            return None
        return share_covering(self._low, self._high, self._stderr, self._truth)

    def _mean_error(self, power: int) -> np.ndarray | None:
        if self._truth is None:
            return None
        errors = (self._theta[self.converged] - self._truth) ** power
        return errors.mean(axis=0) if len(errors) else np.full_like(self._truth, np.nan)

    def _shaped(self, vector: np.ndarray | None) -> PyTree:
        return None if vector is None else self._parameters.unpack(vector)

    def _outcomes(self) -> Outcomes:
        kept = self.converged
        parameters = figures_of_each(
            self.names, kept, self._theta, self._stderr, self._truth, self._coverage
        )
        predictions: list[Figures] = []
        for name, p in self.predictions.items():
            names = [f"{name}{list(i)}" if i else name for i in np.ndindex(p.value.shape[1:])]
            predictions += figures_of_each(names, kept, p.value, p.stderr, p.truth, p.coverage)
        return Outcomes(self.level, self.status, parameters, predictions)

    def _report(self) -> Report:
        return study_report(self._outcomes())

    def _draw(self) -> Figure:
        from jaxcal.views.plots.batches import draw_study

        return draw_study(self._outcomes(), self._parameters.free)

    def _code(self) -> dict[str, Any]:
        return {"start": own_start(self._parameters)}

    def _with_code(self, code: Code) -> Self:
        parameters = restructured(self._parameters, code.start, by_name=True)
        return dataclasses.replace(self, _parameters=parameters)


class Predicted(NamedTuple):
    name: str
    truth: np.ndarray | None
    in_logits: bool
    m: int


class Setup(NamedTuple):
    """All that it takes to turn the replications' rows into a `Study`."""

    parameters: Parameters
    truth: np.ndarray | None
    start: np.ndarray
    bounds: Any
    level: float
    predictions: tuple[Predicted, ...]

    def study(self, rows: dict[str, np.ndarray]) -> Study:
        """`rows` are overwritten."""
        status, dof = rows["status"], rows["dof"]
        failed = status != Status.CONVERGED
        for name in rows.keys() - {"status"}:
            rows[name][failed] = np.nan

        predictions = {}
        for i, (name, truth, in_logits, m) in enumerate(self.predictions):
            value, stderr = rows[f"value{i}"], rows[f"stderr{i}"]
            low, high = wald_interval(value, stderr, self.level, dof)
            if in_logits:
                value, stderr, low, high = from_logits(value, stderr, (low, high), m, self.level)
            predictions[name] = Prediction(value, stderr, low, high, self.level, truth)
        limits = wald_interval(rows["value"], rows["stderr"], self.level, dof)
        fixed = np.where(failed[:, None], np.nan, self.start)
        parts = inside(self.bounds, rows["value"], *limits)
        theta, low, high = (self.parameters.widen(part, fixed) for part in parts)
        return Study(
            _parameters=self.parameters,
            _theta=theta,
            _stderr=self.parameters.widen(rows["stderr"], 0 * fixed),
            _low=low,
            _high=high,
            _truth=self.truth,
            level=self.level,
            status=status,
            predictions=types.MappingProxyType(predictions),
        )


SETUP = fields(
    Setup,
    parameters=PARAMETERS,
    **{name: name for name in ("truth", "start", "bounds", "level")},
    predictions=Codec(list, lambda record: tuple(Predicted(*part) for part in record)),
)
