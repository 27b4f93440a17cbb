"""The result of `fit_many`."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcal.core.arrays import read_only
from jaxcal.core.model import in_use
from jaxcal.core.parameters import first_names
from jaxcal.core.solution import Solution
from jaxcal.core.status import Status
from jaxcal.fitting.joint.problem import JointProblem
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.rows import Rows, with_row
from jaxcal.fitting.terms import FitDetails
from jaxcal.inference import targets
from jaxcal.inference.wald import inside, wald_interval
from jaxcal.numerics.namespace import PyTree
from jaxcal.results import fit_report
from jaxcal.results.fit import Fit
from jaxcal.results.fitted import STORED, Fitted
from jaxcal.results.prediction import Prediction, prediction
from jaxcal.results.unchanged import bind_again, may_differ
from jaxcal.runtime.batches import Batch, solve_many
from jaxcal.runtime.chunks import Member
from jaxcal.runtime.columns import Column, Lazy, Span, as_items, check_alive, read, row_of
from jaxcal.runtime.programs import run
from jaxcal.storage import values
from jaxcal.storage.archive import Record
from jaxcal.storage.code import Code, in_classes_of, least_squares_with, reproducing
from jaxcal.storage.fields import fields
from jaxcal.views import tables
from jaxcal.views.studies import failure_alerts, or_nan
from jaxcal.views.tables import Report, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fits(Fitted[np.ndarray]):
    """Many fits of one model, on the first axis of every array. `fits[i]` is a `Fit`.

    The fits of a stack keep its leading axes, and `fits[i, j]` is a `Fit`. In a joint fit, each row
    repeats what is common: the shared parameters, `sigma`, `dof`, `loglik`, `aic` and `bic`.

    A fit that failed has NaN errors, and holds its last point if it took a step.

    Attributes:
        groups: The labels of `noise_groups`, sorted, in the order of `sigma`'s last axis.
    """

    _solution: Any  # a `Lazy` solution
    _rows: Rows
    _errors: Column | np.ndarray  # of the free parameters
    _shared: tuple[bool, ...] = ()  # for a joint fit, which of the free parameters are

    _kind = "fits"
    _stored = fields(dict, **STORED)

    def __len__(self) -> int:
        return len(self._rows.ys)

    def __iter__(self) -> Iterator[Fit]:
        return map(self._row, range(len(self)))

    def __getitem__(self, index: int | tuple[int, ...]) -> Fit:
        """One row as a `Fit`. Its curve is computed now, from the model and that row of `ys`."""
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != len(self.shape):
            raise IndexError(
                f"These fits have shape {self.shape}, so one needs {len(self.shape)} indices."
            )
        positions = [
            range(size)[operator.index(i)] for size, i in zip(self.shape, indices, strict=True)
        ]
        return self._row(int(np.ravel_multi_index(positions, self.shape)))

    def _row(self, index: int) -> Fit:
        function = self._function()  # first, since an unpickled result takes up its code here
        solution = row_of(self._solution.fields, index)
        # The row may be a view of the user's `ys`, which they are free to change.
        parts = self._rows.read(Span(index, index + 1, 1))
        row, lost = jax.tree.map(lambda leaf: np.array(np.asarray(leaf)[0]), parts)
        problem = with_row(self._problem, row)
        converged = solution.status == Status.CONVERGED
        (estimate,) = inside(problem.bounds, solution.theta)
        theta = self._parameters.widen(estimate, problem.start)
        theta = np.where(np.isnan(theta), problem.start, theta)
        with in_use(function):
            model = bind_again(problem, function, theta).model
            family = problem.family.rebound(problem.y, model.dtype)
            problem = dataclasses.replace(problem, model=model, family=family, detailed=True)
            point = solution._replace(theta=model.free_part(theta))
            again = run(LeastSquares.details_at, model.dtype, problem, point)
        if converged:
            _check_row(index, problem, solution, again.rss)
        elif self._code_may_differ(problem):
            self._check_code()
        details = solution.details._replace(weighting=again.weighting, curve=again.curve)
        joint = functools.partial(self._joint, index) if self._shared else None
        solution = solution._replace(details=details)
        return Fit(problem, solution, self._max_steps, self.groups, lost, joint)

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes of `ys`, on which the fits lie."""
        return self._rows.shape

    @property
    def status(self) -> np.ndarray:
        """How each fit ended, as integers that compare with `jc.Status`."""
        return self._shaped(self._solution.status)

    @property
    def converged(self) -> np.ndarray:
        """Whether each fit converged."""
        return self.status == Status.CONVERGED

    @property
    def steps(self) -> np.ndarray:
        """The number of steps that each fit tried."""
        return self._shaped(self._solution.steps)

    @property
    def dof(self) -> np.ndarray:
        """Each fit's degrees of freedom."""
        return self._shaped(self._solution.details.dof)

    @functools.cached_property
    def fitted(self) -> np.ndarray:
        """The model at each estimate, shaped like `ys`; NaN where `x` is missing.

        It is computed when it is first read, so a loaded result needs the model for it.
        """
        return self._for_each_element(_fitted)

    @functools.cached_property
    def residuals(self) -> np.ndarray:
        """Each fit's, as `Fit.residuals`, from `ys` as it is when this is first read."""
        return self._for_each_element(_residuals)

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Wald intervals `(low, high)`. For the other methods, use `fits[i].interval`."""
        low, high = self._widened(self._wald(level))
        return self._unpacked(low), self._unpacked(high)

    def derive(self, g: Callable[..., Any], level: float = 0.95) -> Prediction:
        """`g(theta)` for each fit, with its error by the delta method."""
        target = targets.derived(g, self._problem.model, self._problem.start)
        solutions = as_items(self._solution.fields._replace(details=None))
        starts = self._rows.own.get("start")

        def items(span: Span) -> PyTree:
            return span.of((starts, solutions), target.model.dtype)

        problem = dataclasses.replace(self._problem, model=target.model, x=None)
        batch = Batch(_measure, problem, target, items, len(self), 0, one_solve=False)
        value, stderr, dof, gradient = read(solve_many(batch).results)
        stderr[~self._converged] = np.nan
        limits = wald_interval(value, stderr, level, dof)
        complex_axis = len(self.shape) if target.model.traits.is_complex else None
        parts = tuple(map(self._shaped, (value, stderr, *limits, gradient)))
        return prediction(parts, level, self._parameters, complex_axis)

    def _shaped(self, values: np.ndarray) -> np.ndarray:
        return read_only(values.reshape(self.shape + values.shape[1:]))

    @property
    def _converged(self) -> np.ndarray:
        return self.converged.ravel()

    @property
    def _details(self) -> FitDetails:
        return FitDetails(*(getattr(self._solution.details, name) for name in FitDetails._fields))

    def _check_code(self) -> None:
        """Raise if the user's code has changed, which only a row that converged can show."""
        if self._converged.any():
            self._row(int(np.argmax(self._converged)))

    def _for_each_element(self, member: Member) -> np.ndarray:
        function = self._function()
        with in_use(function):
            problem = bind_again(self._problem, function, np.nan_to_num(self._problem.start))
            if may_differ(problem.model, self._problem.model):
                self._check_code()

            def items(span: Span) -> PyTree:
                row, lost = self._rows.read(span)
                return row | {"start": span.of(self._theta)}, lost

            batch = Batch(member, problem, None, items, len(self), 0, one_solve=False)
            return self._shaped(solve_many(batch).results.read())

    def _joint(self, focus: int, row: LeastSquares) -> JointProblem:
        """The joint fit as one `row` sees it, with every data set starting at its estimate."""
        template = dataclasses.replace(row, detailed=False)
        own = self._rows.whole() | {"start": np.array(self._theta)}
        return JointProblem.of(template, own, self._shared, own["start"][focus], focus)

    def _code_may_differ(self, now: LeastSquares) -> bool:
        then = self._problem
        return may_differ(now.model, then.model) or now.family.code != then.family.code

    @property
    def _start(self) -> np.ndarray:
        if len(self._parameters.free) == len(self.names):
            return self._problem.start  # no fixed value is needed, so none is fetched
        return np.asarray(self._rows.own.get("start", self._problem.start), float)

    @property
    def _free_stderr(self) -> np.ndarray:
        return self._errors.read() if isinstance(self._errors, Column) else self._errors

    def _report(self) -> Report:
        kept, levels = self._converged, (0.5, 0.025, 0.975)
        quantiles = [or_nan(np.quantile, values[kept], levels) for values in self._theta.T]
        median, low, high = np.transpose(quantiles)
        stderr = np.array([or_nan(np.median, errors[kept]) for errors in self._stderr.T])
        summary = [
            tables.Column("median", median, stderr),
            tables.Column("2.5% of fits", low, stderr),
            tables.Column("97.5% of fits", high, stderr),
            tables.Column("median stderr", stderr, stderr),
            tables.Counts("on a bound", self._at_bound[kept].sum(axis=0)),
            tables.Counts("not determined", np.isinf(self._stderr[kept]).sum(axis=0)),
        ]
        kind = fit_report.title(self._problem)
        kind = kind.lower() if self._family.law is None else kind  # a law's name keeps its capitals
        facts = [("median rss", f"{or_nan(np.median, self.rss.ravel()[kept]):.6g}")]
        if self._shared:
            names = np.array(self.names)[list(self._parameters.free)][list(self._shared)]
            facts.append(("shared", first_names(names.tolist())))
        return Report(
            f"{len(self):,} {kind}s: {kept.sum():,} converged",
            [Table("parameter", self.names, summary)],
            facts,
            alerts=failure_alerts(self.status.ravel()),
            detail=Table("fit", range(len(self)), list(self._each_fit())),
        )

    def _each_fit(self) -> Iterator[tables.Column]:
        yield from map(tables.Column, self.names, self._theta.T)
        yield from map(tables.Column, (f"{name}_stderr" for name in self.names), self._stderr.T)
        noise_names = [f"sigma_{group}" for group in self.groups] or ["sigma"]
        yield from map(tables.Column, noise_names, self.sigma.reshape(len(self), -1).T)
        for name in ("deviance", "dispersion", "rho"):  # which only some families have
            if getattr(self._solution.details, name) is not None:
                yield tables.Column(name, getattr(self, name).ravel())
        for name in ("rss", "dof", "converged"):
            yield tables.Column(name, getattr(self, name).ravel())
        endings = np.array([str(status) for status in Status], object)
        yield tables.Column("status", endings[self.status.ravel()])

    def _draw(self) -> Figure:
        from jaxcal.views.plots.batches import draw_estimates

        kept = self._converged
        return draw_estimates(
            f"Estimates of {kept.sum():,} converged fits, of {len(self):,}",
            [(self.names[i], self._theta[kept, i]) for i in self._parameters.free],
        )

    def _record(self) -> Record:
        rows = self._rows
        check_alive((rows.ys, rows.own))
        own = {name: jax.tree.map(np.asarray, part) for name, part in rows.own.items()}
        return {
            **super()._record(),
            "lost": rows.lost,
            "stderr": self._free_stderr,
            "ys": np.asarray(rows.ys),
            "mask": np.ma.getmaskarray(rows.ys) if np.ma.isMaskedArray(rows.ys) else None,
            "nan_policy": rows.nan_policy,
            "per_fit": {name: values.write_tree(part) for name, part in own.items()},
            "shape": rows.shape,
            "shared": self._shared,
        }

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        parts = cls._stored.read(record)
        problem = dataclasses.replace(parts["_problem"], detailed=False)
        ys, mask = record["ys"], record["mask"]
        own = record["per_fit"]
        rows = Rows(
            problem=problem,
            ys=ys if mask is None else np.ma.masked_array(ys, mask),
            own={name: values.read_tree(part) for name, part in own.items() if part is not None},
            lost=record["lost"],
            nan_policy=record["nan_policy"],
            shape=record["shape"],
        )
        parts |= {"_problem": problem, "_solution": Lazy(parts["_solution"])}
        return cls(**parts, _rows=rows, _errors=record["stderr"], _shared=record["shared"])

    def _with_code(self, code: Code) -> Self:
        problem = least_squares_with(self._problem, code)
        own = dict(self._rows.own)
        if "x" in own:
            own["x"] = in_classes_of(code.x, own["x"])
        if code.model is not None:
            with reproducing("model"):
                problem = bind_again(problem, code.model, problem.start)
        rows = dataclasses.replace(self._rows, problem=problem, own=own)
        fits = dataclasses.replace(self, _problem=problem, _rows=rows)
        own_code = [name for name in ("weights", "family") if name in self._code()]
        if code.model is not None and all(getattr(code, name) is not None for name in own_code):
            subjects = {"weights": "weights function", "family": "family"}
            with reproducing(" or ".join(["model", *map(subjects.get, own_code)])):  # type: ignore[list-item]
                fits._check_code()
        return fits


def _check_row(index: int, problem: LeastSquares, solution: Solution, rss: float) -> None:
    """Raise unless the row's sum of squares is still that of its fit."""
    then, eps = solution.details, np.finfo(problem.model.dtype).eps
    # A shift of a tenth of an error adds a hundredth of the variance. Weights settle less exactly.
    of_variance = np.clip(0.01 / max(then.dof, 1), 10 * eps**0.5, 1e-3)
    share = 1e-3 if problem.family.reweights else of_variance
    rounding = 1e3 * eps * np.linalg.norm(solution.scale * solution.theta)
    if not np.isclose(rss, then.rss, share, rounding**2):
        raise ValueError(
            f"Row {index} no longer gives the fit that it gave: ys, or a value that the model or the "
            "weights function reads, has changed since. Restore it, or fit again."
        )


def _measure(problem: LeastSquares, target: Any, item: tuple[Any, Solution], _: object) -> Any:
    start, solution = item
    if start is not None:
        problem = dataclasses.replace(problem, start=start)
    return solution.status * 0, target.measure_with_dof(problem, solution)


def _fitted(problem: LeastSquares, _: None, item: PyTree, __: object) -> tuple[Array, Array]:
    row, lost = item
    problem = with_row(problem, row)
    fitted = problem.flat(problem.model(problem.x, problem.start)).reshape(problem.y.shape)
    return jnp.int32(Status.CONVERGED), fitted if lost is None else jnp.where(lost, jnp.nan, fitted)


def _residuals(problem: LeastSquares, _: None, item: PyTree, effort: object) -> tuple[Array, Array]:
    status, fitted = _fitted(problem, None, item, effort)
    return status, with_row(problem, item[0]).residuals(fitted)
