"""The result of least squares."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np
import scipy
from numpy.typing import ArrayLike

from jaxcal.core.arrays import as_array, as_count, as_tree, read_only
from jaxcal.core.frames import column_names
from jaxcal.core.labels import check_row_labels
from jaxcal.core.model import in_use
from jaxcal.core.new_inputs import check_like_fitted
from jaxcal.core.solution import degrees_of_freedom, standard_errors
from jaxcal.fitting.censoring import Censoring
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.families.law import Law
from jaxcal.fitting.families.robust import LOSSES
from jaxcal.fitting.joint.problem import JointProblem
from jaxcal.fitting.linear import design_like, linear_model
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.weights import Covariance
from jaxcal.inference import inverse
from jaxcal.inference.bootstrap import Bootstrap
from jaxcal.inference.targets import Output
from jaxcal.inference.wald import check_level, wald_interval
from jaxcal.numerics.namespace import PyTree
from jaxcal.results import fit_report, inversion, new_observations
from jaxcal.results.comparison import Evidence
from jaxcal.results.estimate import Estimate
from jaxcal.results.fitted import STORED, Fitted
from jaxcal.results.prediction import Prediction, prediction
from jaxcal.results.unchanged import bind_and_check, check_family, may_differ, same_values
from jaxcal.runtime.binding import bind
from jaxcal.runtime.indices import check_indices
from jaxcal.runtime.programs import run
from jaxcal.storage.code import Code, least_squares_with, reproducing
from jaxcal.storage.fields import fields
from jaxcal.views.plots.layout import Layout, layout_of
from jaxcal.views.tables import LEVEL, Report, strong_correlations

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Fit(Fitted[np.float64], Estimate):
    """An estimate by least squares or maximum likelihood, with its inference.

    Attributes:
        groups: The labels of `noise_groups`, sorted, in the order of `sigma`.
    """

    _lost: np.ndarray | None = None  # the elements whose inputs are missing
    _joint: Callable[[LeastSquares], JointProblem] | None = None  # the fit that this is a row of

    _kind = "fit"
    _stored = fields(dict, **STORED, lost="_lost")

    def sigma_interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The χ² interval `(low, high)` of `sigma`."""
        tail, dof = (1 - check_level(level)) / 2, self._solution.details.group_dof
        if self._family.loss in LOSSES and not self._family.weights.known:
            dof = 0.3675 * dof  # the efficiency of a median absolute residual
        level = self._family.noise_level(self._solution.details)
        low, high = (level * np.sqrt(dof / scipy.special.chdtri(dof, p)) for p in (tail, 1 - tail))
        return low, high

    @property
    def n(self) -> int:
        """The number of observations used. A complex one counts twice."""
        return int(self._solution.details.count)

    @property
    def dof(self) -> int:
        """The observations used, less the number of parameters that they determine.

        A parameter with a prior counts in part, and the difference is rounded.
        """
        return round(self._solution.details.dof)

    @cached_property
    def fitted(self) -> np.ndarray:
        """The model at the estimate, shaped like `y`; NaN where `x` is missing."""
        fitted = self._solution.details.curve.fitted.reshape(self._problem.y.shape)
        return read_only(fitted if self._lost is None else np.where(self._lost, np.nan, fitted))

    @cached_property
    def residuals(self) -> np.ndarray:
        """`y - fitted`, or for a binomial `y - trials * fitted`; NaN where `y` was omitted."""
        return read_only(self._problem.residuals(self.fitted))

    @cached_property
    def sensitivities(self) -> np.ndarray:
        """The unweighted derivatives of the model: a row for each element of `y`.

        The columns follow `names`, and those of fixed parameters are zero.
        """
        rows = self._parameters.widen(self._solution.details.curve.columns.T)
        if self._lost is not None:
            rows = np.where(self._lost.reshape(-1, 1), np.nan, rows)
        return read_only(rows)

    @cached_property
    def leverage(self) -> np.ndarray:
        """The diagonal of the weighted hat matrix, shaped like `y`. It sums to `n - dof`."""
        solution, y = self._solution, self._problem.y
        columns = self._problem.whitener(solution.details.weighting)(solution.details.curve.columns)
        # Not from the covariance, which need not be the inverse of the curvature.
        if solution.details.hat_factor is not None:
            rows = solution.details.hat_factor.T @ columns
        else:
            scaled = np.nan_to_num(columns / solution.scale[:, None])
            rows = np.linalg.svd(scaled, full_matrices=False).Vh[: solution.determined.sum()]
            rows[:, ~scaled.any(axis=0)] = 0  # the SVD leaves rounding at omitted observations
        return read_only(np.einsum("ij,ij->j", rows, rows).reshape(-1, *y.shape).sum(axis=0))

    def predict(
        self,
        x: PyTree,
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
                A binomial's new observations are counts; for other trials, give `Binomial(trials)`.
            method: `"wald"` or `"bootstrap"`.
            replications: As in `interval`.
            seed: As in `interval`.
            progress: As in `interval`.
        """
        bootstrap = Bootstrap(replications, seed, progress).if_chosen(method)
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
            if np.isscalar(noise) and not noise:
                return self._predict(target, level, bootstrap)
            if (law := self._new_law(noise, model.traits.shape)) is not None:
                mean = self._predict(target, level, bootstrap)
                return new_observations.law_band(law, mean, self.dispersion)
            fitted = None
            if self._family.weights.function is not None:
                fitted = run(operator.call, model.dtype, model, inputs, self._theta)
            spread = self._new_sd(noise, model.traits.shape, fitted)
            return self._predict(target, level, bootstrap, spread)

    def invert(
        self,
        y0: ArrayLike,
        level: float = 0.95,
        replicates: int = 1,
        within: Any = None,
        *,
        noise: Any = True,
    ) -> Prediction:
        """The scalar input behind new readings, with its interval.

        The limits are where the band for new observations crosses `y0`, also beyond `within`. One
        that the band never crosses is infinite. For a line, this is Fieller's interval.

        Args:
            y0: One reading, or an array of them.
            level: The interval's level.
            replicates: The number of observations of which each reading is the mean.
            within: `(low, high)`, where to look for the input; by default, the range of the data.
            noise: As in `predict`, for one observation. With `False`, `y0` is exact.

        Raises:
            ValueError: If a single reading has no solution there, or several. In an array, such a
                reading gives NaN, with one warning for all.

        Examples:
            >>> import jaxcal as jc
            >>> line = jc.fit_linear([[1, 0], [1, 1], [1, 2], [1, 3]], [1.1, 2.9, 5.1, 6.9])
            >>> x = line.invert(4.0)
            >>> print(f"{x.value:.2f}, from {x.low:.2f} to {x.high:.2f}")
            1.50, from 1.19 to 1.81
        """
        readings, level = as_array(y0, "y0"), check_level(level)
        replicates = as_count(replicates, "replicates")
        self._function()
        scalar = inversion.ScalarInput(self._problem)
        known = scalar.values.ravel()[np.isfinite(self._problem.y).ravel()]
        within = inversion.read_within(within, known)
        law = self._new_law(noise, ())
        scale = 1 if law is None else law.scale

        def band(points: np.ndarray) -> tuple[np.ndarray, ...]:
            """The four parts of a `Band`, then the curve's slope in each parameter."""
            mean = self.predict(scalar.with_values(points), level)
            if law is not None:
                spread = new_observations.law_sd(law, mean.value, self.dispersion)
            else:
                spread = self._new_sd(noise, (), mean.value)
            stderr = np.hypot(scale * mean.stderr, spread / np.sqrt(replicates))
            gradient = mean._gradient.reshape(len(points), -1)
            dof = degrees_of_freedom(self._solution, gradient)
            parts = scale * mean.value.ravel(), stderr.ravel()
            return *parts, *wald_interval(*parts, level, dof), *gradient.T

        def band_at(points: np.ndarray) -> inverse.Band:
            return inverse.Band(*inversion.in_blocks(band, points)[:4])

        with np.errstate(all="ignore"):
            self._check_pointwise(band_at, scalar.values.ravel(), scale)
            found = inverse.invert(band_at, readings.ravel(), within, known)
            inversion.raise_or_warn(found, readings, within)
            rises = inversion.in_blocks(band, np.nan_to_num(found.value, nan=within[0]))[4:]
            gradient = -scale * np.transpose(rises) / found.slope[:, None]
        parts = (part.reshape(readings.shape + part.shape[1:]) for part in (*found[:4], gradient))
        return prediction(tuple(parts), level, self._parameters)

    def _check_pointwise(
        self, band_at: inverse.BandAt, inputs: np.ndarray, scale: ArrayLike
    ) -> None:
        """Raise unless the model gives the fitted values at other numbers and orders of inputs."""
        some = np.unique(np.linspace(len(inputs) // 3, len(inputs) - 1, 100).astype(int))
        then, dtype = scale * self.fitted.ravel()[some], self._problem.model.dtype
        if not same_values(band_at(inputs[some]).value, then, dtype):
            raise ValueError(
                "invert needs a model that treats each point alone, but this one gives other values "
                "at a part of its inputs than at all of them."
            )

    def _raise_or_warn(self, advice: str) -> None:
        problem = self._problem
        # Indices may depend on the parameters, and have been checked only at the start.
        check_indices(problem.model, problem.x, self._theta, problem.family.weights.kept(problem.y))
        super()._raise_or_warn(advice)

    def _like_x(self, x: PyTree) -> PyTree:
        if self._function() is linear_model:
            return design_like(x, self._problem.model)
        if isinstance(self._problem.x, np.ndarray) and column_names(x, "x") is not None:
            return as_array(x, "x")
        return as_tree(x, "x")

    def _rebound_problem(self) -> LeastSquares | JointProblem:
        problem = self._with_model()
        rounding = problem.model.rounding(problem.x, self._theta, problem.bounds)
        problem = dataclasses.replace(problem, rounding=rounding, family=self._rebound_family())
        if self._solution.details.joint_rank is None:
            return problem
        if self._joint is None:
            raise ValueError(
                "This is one row of a joint fit, whose profiles and bootstraps need the other rows. "
                "Save or pickle the whole Fits, and take the row from that."
            )
        return self._joint(problem)

    def _with_model(self) -> LeastSquares:
        """The problem with its model as it is now, if that still gives the fitted values."""
        function = self._function()  # first, since an unpickled result takes up its code here
        return bind_and_check(self._problem, function, self._solution, self._theta)

    def _rebound_family(self) -> Family:
        """The family with the user's code as it is now, if that still gives the same values."""
        problem = self._problem
        family = problem.family.rebound(problem.y, problem.model.dtype)
        if family.code != problem.family.code:
            check_family(dataclasses.replace(problem, family=family), self._solution)
        return family

    def _new_law(self, noise: Any, shape: tuple[int, ...]) -> Law | None:
        """The law of new observations, unless their noise is normal or none."""
        is_of_law = noise is True or noise is np.True_ or isinstance(noise, Law)
        if self._family.law is None or not is_of_law:
            return None
        return new_observations.new_law(self._rebound_family().law, noise, shape)

    def _new_sd(self, noise: Any, shape: tuple[int, ...], fitted: np.ndarray | None) -> np.ndarray:
        if not (noise is True or noise is np.True_):
            return new_observations.given_sd(noise, shape)
        family, dtype = self._rebound_family(), self._problem.model.dtype
        return new_observations.normal_sd(family, self._solution.details, fitted, dtype)

    def _root_weights(self) -> np.ndarray:
        """What each residual is multiplied by in the fit; 1 under a full covariance."""
        ones = np.ones(self._problem.y.size)
        if isinstance(self._family.weights, Covariance):
            return ones
        return self._problem.whitener(self._solution.details.weighting)._replace(lags=None)(ones)

    def _evidence(self) -> Evidence:
        problem, family, details = self._problem, self._family, self._solution.details
        white, y = problem.whitener(None), problem.observed.y
        by_likelihood = family.law is not None or family.censoring is not None
        is_estimated = family.weights.function or family.group_count or details.rho is not None
        is_testable = not (is_estimated or problem.errors or details.hat_factor is not None)
        # Neither the rows' order nor omitted rows affect these two numbers.
        sizes = np.sum(white(y) ** 2), np.exp(white.log_det(y.size) / self.n)
        flags = family.weights.known, white.lower is None, problem.input_noise is None
        return Evidence(
            observations=np.sort(
                problem.y.ravel()[slice(None) if white.used is None else white.used]
            ),
            is_likelihood=family.loss not in LOSSES,
            misfit=-2 * self.loglik if by_likelihood else self.rss,
            is_noise_known=by_likelihood or family.weights.known,
            noise_kind=(fit_report.title(problem), *flags),
            noise_mark=np.array(sizes) if is_testable else None,
        )

    def _report(self) -> Report:
        problem, details = self._problem, self._solution.details
        facts = [("n", f"{self.n:,}"), ("dof", f"{self.dof:,}")]
        facts += fit_report.noise_facts(problem, details, self.groups)
        if self._family.loss not in LOSSES:  # a robust loss is not a likelihood
            facts += [("AIC", f"{self.aic:.6g}"), ("BIC", f"{self.bic:.6g}")]
        facts += fit_report.option_facts(problem)
        facts += strong_correlations(self.corr, self.names)
        notes = list(fit_report.residual_notes(problem, details)) if self.converged else []
        title = f"{fit_report.title(problem)}: {self._ending()}"
        return Report(title, [self._parameter_table()], facts, notes, self._alerts())

    def _draw(self) -> Figure:
        from jaxcal.views.plots.fits import FitValues, draw_fit

        model, x = self._problem.model, self._problem.x
        has_code = model.function is not None and not model.is_black_box
        has_curve = has_code and self.converged and isinstance(x, np.ndarray) and x.ndim <= 1
        shown = FitValues(
            y=self._problem.observed.y,
            sides=(self._family.censoring or Censoring()).sides(self._problem.y.shape).ravel(),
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
        leaves = itertools.compress(jax.tree.leaves_with_path(self._problem.x), model.traits.reads)
        read = [(jax.tree_util.keystr(path, simple=True, separator="."), x) for path, x in leaves]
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

    def _with_code(self, code: Code) -> Self:
        fit = dataclasses.replace(self, _problem=least_squares_with(self._problem, code))
        if (code.weights is not None or code.family is not None) and fit.converged:
            with reproducing("weights function" if code.family is None else "family"):
                check_family(fit._problem, fit._solution)
        if code.model is None:
            return fit
        with reproducing("model"):
            return dataclasses.replace(fit, _problem=fit._with_model())
