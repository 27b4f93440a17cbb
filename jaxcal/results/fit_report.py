"""What a fit's report says of its noise: the facts, and what its residuals contradict."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from jaxcal.core.parameters import first_names
from jaxcal.fitting import diagnostics
from jaxcal.fitting.problem import LeastSquares
from jaxcal.fitting.terms import FitDetails

_EXACT = 1e4  # roundings of the data, within which residuals say nothing of the noise


def title(problem: LeastSquares) -> str:
    family = problem.family
    if family.law is not None:
        return f"{family.law.name} fit"
    return "Least-squares fit" if family.censoring is None else "Censored fit"


def noise_facts(
    problem: LeastSquares, details: FitDetails, groups: tuple[Hashable, ...]
) -> Iterator[tuple[str, str]]:
    family = problem.family
    if family.law is not None:
        yield "deviance", f"{details.deviance:.6g}"
    else:
        yield "loss", family.loss
        if groups:
            levels = zip(groups, details.sigma, strict=True)
            yield "sigma", first_names([f"{group}: {level:.4g}" for group, level in levels])
        elif family.weights.known:
            yield "sigma", f"known; the residuals are {details.sigma:.4g} times as large"
        else:
            yield "sigma", f"{details.sigma:.4g}"
        yield "rss", f"{details.rss:.6g}"
    for name in ("dispersion", "rho"):
        if getattr(details, name) is not None:
            yield name, f"{getattr(details, name):.4g}"


def option_facts(problem: LeastSquares) -> Iterator[tuple[str, str]]:
    if problem.family.censoring is not None:
        sides = problem.family.censoring.sides(problem.y.shape)[np.isfinite(problem.y)]
        yield "censored", f"{np.sum(sides < 0):,} on the left, {np.sum(sides > 0):,} on the right"
    if problem.input_noise is not None:
        yield "noise in x", "known"
    if problem.prior is not None:
        parameters, (means, weights) = problem.model.parameters, problem.prior
        own = zip(parameters.free, means, weights, strict=True)
        priors = [f"{parameters.names[i]} = {m:g} +/- {1 / w:g}" for i, m, w in own if w]
        yield "priors", first_names(priors)
    if problem.errors is not None:
        yield "errors", problem.errors.name


def residual_notes(problem: LeastSquares, details: FitDetails) -> Iterator[str]:
    """Only of what the fit's options do not allow for."""
    family, observed, law = problem.family, problem.observed, problem.family.law
    errors = problem.errors
    is_tested = family.censoring is None and (law is None or law.is_count)
    if details.curve is None or not is_tested or (errors and errors.allows_dependence):
        return
    white, fitted = problem.whitener(details.weighting), details.curve.fitted
    residuals = white(observed.y - fitted)[: fitted.size]
    rounding = np.finfo(problem.model.dtype).eps * np.linalg.norm(white(fitted))
    if np.linalg.norm(residuals) <= _EXACT * rounding:
        return
    used = np.ones(fitted.size, bool) if white.used is None else white.used
    residuals = np.where(used, residuals, np.nan)
    correlation = diagnostics.lag_correlation(np.squeeze(residuals.reshape(observed.shape)))
    if correlation is not None:
        options = 'errors="serial"' if law or white.lags else 'correlation="ar1" or errors="serial"'
        yield (
            f"Neighbouring residuals are correlated ({correlation:.2f}), so the errors may be too "
            f"small. If the model follows the data's trend, pass {options}."
        )
    if errors is not None:
        return
    if law is None and diagnostics.is_uneven(residuals, fitted.real):
        yield (
            "The residuals are uneven in size, so the errors may be wrong. Pass weights, or "
            'errors="sandwich".'
        )
    if law is not None and not law.has_dispersion and details.joint_rank is None:
        variances = (law.scale**2 / details.weighting.weights.reshape(observed.shape)).ravel()  # type: ignore[union-attr]
        if factor := diagnostics.overdispersion(details.rss, details.dof, variances[used]):
            options = "" if law.arrays() else "family=jc.families.NegativeBinomial(), or "
            yield (
                f"The counts vary {factor:.2g} times as much as the family allows, so the errors "
                f'are too small. Pass {options}errors="sandwich".'
            )
