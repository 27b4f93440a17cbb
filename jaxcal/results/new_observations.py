"""The noise of observations that are still to be made."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxcal.core.arrays import as_array, broadcasts
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.families.law import Law
from jaxcal.fitting.terms import FitDetails
from jaxcal.fitting.weights import Weights
from jaxcal.results.prediction import Prediction
from jaxcal.runtime.programs import run


def given_sd(noise: Any, shape: tuple[int, ...]) -> np.ndarray:
    spread = as_array(noise, "noise")
    if not broadcasts(spread.shape, shape) or not (np.isfinite(spread) & (spread >= 0)).all():
        raise ValueError(
            f"noise must be True, False, or non-negative standard deviations that broadcast "
            f"to the prediction's shape {shape}."
        )
    return spread


def normal_sd(
    family: Family, details: FitDetails, fitted: np.ndarray | None, dtype: str
) -> np.ndarray:
    """As the fit estimated it. Only a function of weights needs the `fitted` values."""
    weights = family.weights
    with np.errstate(divide="ignore", invalid="ignore"):
        level = np.nan_to_num(family.noise_level(details), nan=np.inf)
    if fitted is not None and weights.function is not None and not family.group_count:
        return level / np.sqrt(run(Weights.at, dtype, weights, fitted)).reshape(fitted.shape)
    common = weights.common_sd()
    if family.group_count or common is None:
        raise ValueError(
            "The noise of this fit is uneven, so noise=True does not say how noisy a new "
            "observation is. Pass its standard deviation as noise= instead."
        )
    return np.asarray(common if weights.known else level * common)


def new_law(fitted_law: Law, noise: Any, shape: tuple[int, ...]) -> Law:
    """The law of new observations: the fit's own if `noise` is true, or one with other trials."""
    if isinstance(noise, Law):
        arrays = {name: as_array(values, name) for name, values in noise.arrays().items()}
        suits = all(broadcasts(values.shape, shape) for values in arrays.values())
        if type(noise) is not type(fitted_law) or not suits:
            raise ValueError(
                f"noise must be a {fitted_law.name} that suits the prediction's shape {shape}."
            )
        return dataclasses.replace(noise, **arrays)
    arrays = {name: np.unique(values[values > 0]) for name, values in fitted_law.arrays().items()}
    for name, distinct in arrays.items():
        if len(distinct) > 1:
            raise ValueError(
                f"The {name} of this fit differ, so noise=True does not say those of a new "
                f"observation. Pass noise=jc.families.{fitted_law.name}({name})."
            )
    return dataclasses.replace(fitted_law, **{name: values[0] for name, values in arrays.items()})


def law_sd(law: Law, fitted: np.ndarray, dispersion: Any) -> np.ndarray:
    """On the observations' own scale."""
    with np.errstate(invalid="ignore"):
        return law.scale * np.sqrt(np.maximum(law.variance(fitted, dispersion), 0))


def law_band(law: Law, mean: Prediction, dispersion: Any) -> Prediction:
    """The law's own quantiles, each moved out by the mean's uncertainty on that side, in squares."""
    value, tail = law.scale * mean.value, (1 - mean.level) / 2
    below = value - law.quantile(tail, mean.value, dispersion)
    above = law.quantile(1 - tail, mean.value, dispersion) - value
    low = value - np.hypot(np.maximum(below, 0), value - law.scale * mean.low)
    high = value + np.hypot(np.maximum(above, 0), law.scale * mean.high - value)
    if law.is_count:
        most = law.scale if law.arrays() else np.inf
        low, high = np.clip(np.round([low, high]), 0, most)
    stderr = np.hypot(law_sd(law, mean.value, dispersion), law.scale * mean.stderr)
    return mean._chained(law.scale, value=value, stderr=stderr, low=low, high=high)
