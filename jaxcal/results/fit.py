"""The result of least squares."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
import scipy

from jaxcal.core.arrays import as_array, as_tree, check_choice, read_only
from jaxcal.core.frames import column_names
from jaxcal.core.labels import check_row_labels
from jaxcal.core.model import in_use
from jaxcal.core.new_inputs import check_like_fitted
from jaxcal.core.parameters import first_names
from jaxcal.core.solution import degrees_of_freedom, standard_errors
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.linear import design_like, linear_model
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.weights import Covariance
from jaxcal.inference.targets import Output
from jaxcal.inference.wald import check_level, wald_interval
from jaxcal.results.comparison import Evidence
from jaxcal.results.estimate import Bootstrap, Estimate
from jaxcal.results.prediction import Prediction
from jaxcal.results.unchanged import bind_and_check, check_weights, may_differ, same_values
from jaxcal.runtime.binding import bind
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.runtime.indices import check_indices
from jaxcal.runtime.programs import run
from jaxcal.storage import problems, values
from jaxcal.storage.archive import Record
from jaxcal.storage.code import (
    Code,
    code_of_least_squares,
    least_squares_with,
    reproducing,
)
from jaxcal.views.estimates import LEVEL, strong_correlations
from jaxcal.views.plots.layout import Layout, layout_of
from jaxcal.views.tables import Report

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Estimate):
    """A least-squares estimate with its inference.

    Attributes:
        groups: The labels of `noise_groups`, sorted, in the order of `sigma`.
    """

    _problem: LeastSquares
    groups: tuple[Any, ...] = ()
    _lost: np.ndarray | None = None  # the elements whose inputs are missing

    _kind = "fit"

    @property
    def sigma(self) -> Any:
        """The noise level at unit weight; with `noise_groups`, one for each of `groups`.

        With known `sigma`, the factor by which the residuals exceed it. With a robust loss, the
        scale of the residuals that outliers do not move.
        """
        return self._solution.details.sigma

    def sigma_interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The χ² interval `(low, high)` of `sigma`."""
        tail, dof = (1 - check_level(level)) / 2, self._solution.details.group_dof
        if self._family.loss != "squares" and not self._family.weights.known:
            dof = 0.3675 * dof  # the efficiency of a median absolute residual
        low, high = (
            self.sigma * np.sqrt(dof / scipy.special.chdtri(dof, p)) for p in (tail, 1 - tail)
        )
        return low, high

    @property
    def rss(self) -> np.float64:
        """The weighted sum of squared residuals."""
        return self._solution.details.rss

    @property
    def n(self) -> int:
        """The number of observations used. A complex one counts twice."""
        return int(self._solution.details.count)

    @property
    def dof(self) -> int:
        """The observations used, less the number of parameters that they determine."""
        return int(self._solution.details.dof)

    @property
    def loglik(self) -> np.float64:
        """The Gaussian log-likelihood at the estimate."""
        with np.errstate(divide="ignore"):
            return self._family.loglik(self._solution.details)

    @property
    def aic(self) -> np.float64:
        """Akaike's criterion. Each estimated noise level counts as a parameter."""
        return 2 * self._estimated - 2 * self.loglik

    @property
    def bic(self) -> np.float64:
        """The Bayesian criterion. Each estimated noise level counts as a parameter."""
        return np.log(self.n) * self._estimated - 2 * self.loglik

    @cached_property
    def fitted(self) -> np.ndarray:
        """The model at the estimate, shaped like `y`; NaN where `x` is missing."""
        fitted = self._solution.details.curve.fitted.reshape(self._problem.y.shape)
        return read_only(fitted if self._lost is None else np.where(self._lost, np.nan, fitted))

    @cached_property
    def residuals(self) -> np.ndarray:
        """`y - fitted`; NaN where an observation was omitted."""
        return read_only(self._problem.y - self.fitted)

    @cached_property
    def sensitivities(self) -> np.ndarray:
        """The unweighted derivatives of the model: a row for each element of `y`.

        The columns follow `names`, and those of fixed parameters are zero.
        """
        rows = self._parameters.widen(self._solution.details.curve.columns.T)
        return read_only(
            rows if self._lost is None else np.where(self._lost.reshape(-1, 1), np.nan, rows)
        )

    @cached_property
    def leverage(self) -> np.ndarray:
        """The diagonal of the weighted hat matrix, shaped like `y`. It sums to the rank."""
        solution, y = self._solution, self._problem.y
        columns = self._problem.whitener(solution.details.weighting)(solution.details.curve.columns)
        # Not from the covariance, which need not be the inverse of the curvature.
        scaled = np.nan_to_num(columns / solution.scale[:, None])
        rows = np.linalg.svd(scaled, full_matrices=False).Vh[: solution.determined.sum()]
        return read_only(np.einsum("ij,ij->j", rows, rows).reshape(-1, *y.shape).sum(axis=0))

    def predict(
        self,
        x: Any,
        level: float = 0.95,
        noise: Any = False,
        method: str = "wald",
        *,
        replications: int = 1000,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Prediction:
        """The model at new inputs, with a pointwise band.

        Args:
            x: Inputs in the form that the model takes.
            level: The band's level.
            noise: `False` gives a band for the mean, and `True` one for new observations. Where
                the noise is uneven, give the new observations' standard deviation instead.
            method: `"wald"` or `"bootstrap"`.
            replications: As in `interval`.
            seed: As in `interval`.
            progress: As in `interval`.
        """
        check_choice(method, "method", ("wald", "bootstrap"))
        function = self._function()
        check_row_labels(x=x, noise=noise)
        check_like_fitted(x, self._problem.model.labels)
        inputs = self._like_x(x)
        with in_use(function):
            then = self._problem.model
            model = bind(function, self._parameters, inputs, self._theta, then.dtype)
            if function is not linear_model and may_differ(model, then):
                self._with_model()  # which refuses a model that has changed
            target = Output(model, inputs)
            check_indices(target.model, inputs, self._theta)
            spread = 0.0 if np.isscalar(noise) and not noise else self._new_noise(noise, target)
            bootstrap = Bootstrap(replications=replications, seed=seed, progress=progress)
            return self._predict(target, level, method, bootstrap, spread)

    @property
    def _family(self) -> Family:
        return self._problem.family

    @property
    def _estimated(self) -> int:
        return self.n - self.dof + self._family.estimated_count

    def _raise_or_warn(self, advice: str) -> None:
        problem = self._problem
        # Indices may depend on the parameters, and have been checked only at the start.
        check_indices(problem.model, problem.x, self._theta, problem.family.weights.kept(problem.y))
        super()._raise_or_warn(advice)

    def _like_x(self, x: Any) -> Any:
        if self._function() is linear_model:
            return design_like(x, self._problem.model)
        if isinstance(self._problem.x, np.ndarray) and column_names(x, "x") is not None:
            return as_array(x, "x")
        return as_tree(x, "x")

    def _rebound_problem(self) -> LeastSquares:
        problem = self._with_model()
        model = problem.model.measured(problem.x, self._theta, problem.bounds)
        return dataclasses.replace(problem, model=model, family=self._rebound_family())

    def _with_model(self) -> LeastSquares:
        """The problem with its model as it is now, if that still gives the fitted values."""
        function = self._function()  # first, since an unpickled result takes up its code here
        return bind_and_check(self._problem, function, self._solution, self._theta)

    def _rebound_family(self) -> Family:
        """The family with the user's code as it is now, if that still gives the weights."""
        problem = self._problem
        family = problem.family.rebound(problem.y, problem.model.dtype)
        if family.weights.function != problem.family.weights.function:
            check_weights(dataclasses.replace(problem, family=family), self._solution)
        return family

    def _new_noise(self, noise: Any, target: Output) -> np.ndarray:
        """The standard deviation of new observations."""
        if not isinstance(noise, bool | np.bool_):
            spread = as_array(noise, "noise")
            shape = target.model.traits.shape
            fits = spread.ndim <= len(shape) and all(
                own in (1, wanted)
                for own, wanted in zip(spread.shape[::-1], shape[::-1], strict=False)
            )
            if not fits or not (np.isfinite(spread) & (spread >= 0)).all():
                raise ValueError(
                    f"noise must be True, False, or non-negative standard deviations that broadcast "
                    f"to the prediction's shape {shape}."
                )
            return spread
        weights, level = self._family.weights, np.nan_to_num(self.sigma, nan=np.inf)
        if weights.function is not None and not self.groups:
            model = target.model
            fitted = run(operator.call, model.dtype, model, target.x, self._theta)
            function = self._rebound_family().weights.function
            return level / np.sqrt(run(_weights_of, model.dtype, function, fitted))
        common = weights.common_sd()
        if self.groups or common is None:
            raise ValueError(
                "The noise of this fit is uneven, so noise=True does not say how noisy a new "
                "observation is. Pass its standard deviation as noise= instead."
            )
        return np.asarray(common if weights.known else level * common)

    def _root_weights(self) -> np.ndarray:
        """What each residual is multiplied by in the fit; 1 under a full covariance."""
        problem = self._problem
        if isinstance(problem.family.weights, Covariance):
            return np.ones(problem.y.size)
        return problem.whitener(self._solution.details.weighting)(np.ones(problem.y.size))

    def _evidence(self) -> Evidence:
        problem = self._problem
        white = problem.whitener(None)
        y = problem.y.ravel()
        weights = problem.family.weights
        mark = None
        if not problem.family.reweights:
            # Neither the rows' order nor omitted rows affect these two numbers.
            size = np.exp(white.log_det(y.size) / self.n)
            mark = np.array([weights.known, white.lower is None, np.sum(white(y) ** 2), size])
        return Evidence(
            observations=np.sort(y if white.used is None else y[white.used]),
            is_likelihood=self._family.loss == "squares",
            is_noise_known=weights.known,
            noise_mark=mark,
        )

    def _report(self) -> Report:
        weights = self._family.weights
        if self.groups:
            sigma = first_names(
                [f"{g}: {s:.4g}" for g, s in zip(self.groups, self.sigma, strict=True)]
            )
        elif weights.known:
            sigma = f"known; the residuals are {self.sigma:.4g} times as large"
        else:
            sigma = f"{self.sigma:.4g}"
        facts = [
            ("n", f"{self.n:,}"),
            ("dof", f"{self.dof:,}"),
            ("loss", self._family.loss),
            ("sigma", sigma),
            ("rss", f"{self.rss:.6g}"),
        ]
        if self._family.loss == "squares":  # a robust loss is not a likelihood
            facts += [("AIC", f"{self.aic:.6g}"), ("BIC", f"{self.bic:.6g}")]
        facts += strong_correlations(self.corr, self.names)
        title = f"Least-squares fit: {self._ending()}"
        return Report(title, [self._parameter_table()], facts, alerts=self._alerts())

    def _draw(self) -> Figure:
        from jaxcal.views.plots.fits import FitValues, draw_fit

        model, x = self._problem.model, self._problem.x
        has_code = model.function is not None and not model.is_black_box
        has_curve = has_code and self.converged and isinstance(x, np.ndarray) and x.ndim <= 1
        shown = FitValues(
            y=self._problem.y.ravel(),
            fitted=self.fitted.ravel(),
            root_weights=self._root_weights(),
            layout=self._layout(),
            limits=self._band_at_data,
            predict=self._band_at if has_curve else None,
            agree=functools.partial(same_values, dtype=model.dtype),
            alert=None if self.converged else f"Not converged ({self.status})",
        )
        return draw_fit(shown)

    def _layout(self) -> Layout:
        model = self._problem.model
        leaves = jax.tree.leaves_with_path(self._problem.x)
        read = [
            (jax.tree_util.keystr(path, simple=True, separator="."), leaf)
            for (path, leaf), is_read in zip(leaves, model.traits.reads, strict=True)
            if is_read
        ]
        has_named_columns = model.function is linear_model and self.names[0] != "theta[0]"
        return layout_of(self.fitted, read, self.names if has_named_columns else None)

    def _band_at_data(
        self, elements: np.ndarray, part: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """From the stored derivatives, so that it needs no model."""
        solution = self._solution
        gradients = part(solution.details.curve.columns[:, elements].T)
        stderr = standard_errors(solution, gradients)
        dof = degrees_of_freedom(solution, gradients)
        return wald_interval(part(self.fitted.ravel()[elements]), stderr, LEVEL, dof)

    def _band_at(self, x: np.ndarray) -> tuple[np.ndarray, ...]:
        band = self.predict(x, LEVEL)
        return band.value, band.low, band.high

    def _record(self) -> Record:
        return {
            "problem": problems.write_least_squares(self._problem),
            "solution": problems.FIT_SOLUTION.write(self._solution),
            "max_steps": self._max_steps,
            "group_labels": values.write_label(self.groups),
            "lost": self._lost,
        }

    @classmethod
    def _from_record(cls, record: Record) -> Fit:
        return cls(
            _problem=problems.read_least_squares(record["problem"]),
            _solution=problems.FIT_SOLUTION.read(record["solution"]),
            _max_steps=record["max_steps"],
            groups=values.read_label(record["group_labels"]),
            _lost=record["lost"],
        )

    def _code(self) -> dict[str, Any]:
        return super()._code() | code_of_least_squares(self._problem)

    def _with_code(self, code: Code) -> Self:
        fit = dataclasses.replace(self, _problem=least_squares_with(self._problem, code))
        if code.weights is not None and fit.converged:
            with reproducing("weights function"):
                check_weights(fit._problem, fit._solution)
        if code.model is None:
            return fit
        with reproducing("model"):
            return dataclasses.replace(fit, _problem=fit._with_model())


def _weights_of(weights: KeyedCode, fitted: Any) -> Any:
    return weights.code(fitted)
