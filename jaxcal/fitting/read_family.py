"""From the options that describe a fit's noise to its `Family`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from numpy.typing import ArrayLike

from jaxcal.core.arrays import (
    as_array,
    broadcasts,
    check_choice,
    check_each,
    float_copy,
    on_device,
    squeezed,
)
from jaxcal.core.observations import numbered, read_mask
from jaxcal.fitting.censoring import Censoring
from jaxcal.fitting.families.autoregressive import Autoregressive
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.families.censored import Censored
from jaxcal.fitting.families.custom import Custom
from jaxcal.fitting.families.gaussian import Gaussian
from jaxcal.fitting.families.law import Law
from jaxcal.fitting.families.likelihood import Likelihood
from jaxcal.fitting.families.robust import LOSSES, Robust
from jaxcal.fitting.options import FitOptions
from jaxcal.fitting.weights import Covariance, Weights, factored
from jaxcal.numerics.namespace import AnyArray
from jaxcal.runtime.fingerprint import fingerprint
from jaxcal.runtime.tracing import precision

MAX_COVARIANCE = 20_000
MAX_GROUPS = 1_000
_SHORTEST_SERIES = 4

_ONLY_NORMAL = 'AR(1) noise is normal, and in y alone. Drop correlation, and pass errors="serial"'
# An option, those that it cannot be combined with, and why.
_CONTRADICTIONS = [
    ("family", "sigma weights noise_groups loss", "the family sets each observation's variance"),
    ("family", "sigma_x", "noise in x is weighed against normal noise in y"),
    ("correlation", "family censored loss sigma_x", _ONLY_NORMAL),
    ("matrix", "correlation", "the matrix already gives the correlations"),
    ("censored", "loss", "a robust loss gives no chance of lying beyond a limit"),
    ("censored", "sigma_x", "a limit has no distance from the curve"),
    ("matrix", "censored sigma_x", "that needs independent observations"),
    ("complex", "family censored sigma_x", "give its real and imaginary parts as two columns"),
]


class Data(NamedTuple):
    """What the options are checked against."""

    y: AnyArray  # one data set
    present: np.ndarray | None = None
    dtype: str | None = None  # None in the user's own trace, where nothing is cached
    per_fit: frozenset[str] = frozenset()  # the options that have a batch's fits on a first axis
    is_observed: bool = True  # false where `y` only stands in for the data of a batch or study
    is_joint: bool = False  # whether other data sets share some of the parameters


def read_family(options: FitOptions, data: Data) -> tuple[Family, tuple[Hashable, ...]]:
    """The family, and the labels of its noise groups."""
    check_choice(options.loss, "loss", ("squares", *LOSSES))
    if options.correlation is not None:
        check_choice(options.correlation, "correlation", ("ar1",))
    weights = _read_weights(options, data)
    censoring = _read_censoring(options, data)
    _check_pairs(options, weights, data)
    law = None if options.family is None else _read_law(options.family, data)
    groups, labels = None, ()
    if options.noise_groups is not None:
        if weights.known or isinstance(weights, Covariance):
            raise ValueError(
                "noise_groups estimates a noise level for each group, so it cannot be combined "
                "with sigma or with a matrix of weights."
            )
        groups, labels = _read_groups(options.noise_groups, data)
    loss = options.loss if law is None else "likelihood"
    kind = family_kind(loss, censoring, options.correlation)
    family = kind(weights, groups, len(labels), loss, bool(options.priors), law, censoring)
    return _checked(family, data), labels


def family_kind(loss: str, censoring: Censoring | None, correlation: str | None) -> type[Family]:
    if loss == "likelihood":
        return Likelihood
    if censoring is not None:
        return Censored
    if correlation is not None:
        return Autoregressive
    return Gaussian if loss == "squares" else Robust


def _check_pairs(options: FitOptions, weights: Weights, data: Data) -> None:
    """Refuse options that contradict each other."""
    named = ("family", "sigma", "weights", "noise_groups", "sigma_x", "correlation")
    given = {name: name for name in named if getattr(options, name) is not None}
    for name in Censoring._fields:
        if getattr(options, name) is not None:
            given["censored"] = name
    if options.loss != "squares":
        given["loss"] = f"loss={options.loss!r}"
    if isinstance(weights, Covariance):
        given["matrix"] = "a matrix for " + ("sigma" if weights.known else "weights")
    if data.y.dtype.kind == "c":
        given["complex"] = "complex y"
    for first, others, reason in _CONTRADICTIONS:
        for other in others.split():
            if first in given and other in given:
                raise ValueError(
                    f"{given[first]} cannot be combined with {given[other]}: {reason}."
                )
    if "sigma_x" in given and "sigma" not in given:
        raise ValueError(
            "sigma_x needs sigma, the known noise in y, since the estimate depends on their ratio."
        )
    if "correlation" in given and max(data.y.shape[:1], default=0) < _SHORTEST_SERIES:
        raise ValueError(
            f'correlation="ar1" runs along the first axis of y, which has shape {data.y.shape}. It '
            f"needs at least {_SHORTEST_SERIES} observations there."
        )


def _read_censoring(options: FitOptions, data: Data) -> Censoring | None:
    masks = {}
    for name in Censoring._fields:
        mask = getattr(options, name)
        if mask is not None:
            is_ready = name in data.per_fit and type(mask) is np.ndarray and mask.dtype == bool
            may_be_traced = data.dtype is None and isinstance(mask, jax.core.Tracer)
            if not (is_ready or may_be_traced):
                mask = read_mask(mask, name)
            masks[name] = like_y(mask, name, data)
    is_known = data.is_observed and data.dtype is not None
    if not masks or (is_known and not any(mask.any() for mask in masks.values())):
        return None
    return Censoring(**masks)


def _read_law(family: object, data: Data) -> Law:
    if isinstance(family, type) or not hasattr(family, "logpdf"):
        raise TypeError(
            "family must be jc.families.Poisson(), Binomial(trials), NegativeBinomial(), or an "
            f"instance of your own class with logpdf(y, fitted), not {family!r}."
        )
    if not isinstance(family, Law):
        return Custom.of(family, data.y, data.dtype)
    arrays = {
        name: like_y(_as_numbers(values, name, name in data.per_fit), name, data)
        for name, values in family.arrays().items()
    }
    return dataclasses.replace(family, **arrays)


def _checked(family: Family, data: Data) -> Family:
    """`family`, if it can have given the data. In a batch, each member gets a status instead."""
    if data.dtype is None or data.per_fit or (family.law is None and family.censoring is None):
        return family
    used = np.ones(data.y.shape, bool) if data.present is None else data.present
    if family.law is not None:
        y = np.where(used, data.y if data.is_observed else 0.0, np.nan)
        # Before there are data, only the law's own arrays can be at fault.
        faults = family.law.faults(y if data.is_observed else np.full_like(y, np.nan))
        family.law.check("y is", y, faults)
    if family.censoring is not None and data.is_observed:
        family.censoring.check(used)
    return family


def _read_weights(options: FitOptions, data: Data) -> Weights:
    known = options.sigma is not None
    if known and options.weights is not None:
        raise ValueError(
            "Give sigma (known noise) or weights (relative, with the level estimated), not both."
        )
    if callable(options.sigma):
        raise TypeError(
            "sigma cannot be a function. For noise that depends on the fit, use weights."
        )
    name = "sigma" if known else "weights"
    values, y = getattr(options, name), data.y
    if values is None:
        return Weights()
    if callable(values):
        return Weights(function=fingerprint(values, values, (y,), data.dtype))

    per_fit = name in data.per_fit
    # Before any copy, which for such a matrix would take gigabytes.
    if y.size > MAX_COVARIANCE and _outer_shape(values)[per_fit:] == (y.size, y.size):
        raise ValueError(
            f"{name} is a matrix for {y.size:,} observations; the limit is {MAX_COVARIANCE:,}. "
            "Whiten the data and the model yourself, using the matrix's structure."
        )
    values = _as_numbers(values, name, per_fit)
    is_checked = not per_fit and not isinstance(values, jax.core.Tracer)
    if y.size > 1 and values.shape[per_fit:] == (y.size, y.size):
        variances = None
        if is_checked:
            values, variances = _checked_matrix(values, name, data.present)
        return Covariance(values, known, variances=variances)
    values = like_y(values, name, data)
    if is_checked:
        bad = ~(np.isfinite(values) & (values > 0 if known else values >= 0))
        rule = f"{name} must be {'positive' if known else 'non-negative'} and finite"
        check_each(values, bad if data.present is None else bad & data.present, rule)
    return Weights(values, known)


def _as_numbers(values: Any, name: str, per_fit: bool) -> AnyArray:
    """As an array. One that is traced, or that a batch reads a chunk at a time, stays as it is."""
    is_large = isinstance(values, np.memmap) or (on_device(values) and values.dtype.kind == "f")
    if isinstance(values, jax.core.Tracer) or (per_fit and is_large):
        return values
    return as_array(values, name)


def like_y(values: AnyArray, name: str, data: Data) -> AnyArray:
    """`values` in a shape that broadcasts to `y`, after any axis of fits."""
    per_fit = name in data.per_fit
    shape = values.shape[:per_fit] + aligned(values.shape[per_fit:], data.y.shape, name)
    with precision("float64") if per_fit else contextlib.nullcontext():
        return values.reshape(shape)


def _outer_shape(values: ArrayLike) -> tuple[int, ...]:
    """The shape that `values` would have as an array, found without making one."""
    if isinstance(values, list | tuple) and values:
        return len(values), *_outer_shape(values[0])
    return tuple(getattr(values, "shape", ()))


def aligned(shape: tuple[int, ...], target: tuple[int, ...], name: str) -> tuple[int, ...]:
    """The shape in which an argument broadcasts to `y`."""
    if squeezed(shape) == squeezed(target):
        return target
    if broadcasts(shape, target):
        return shape
    raise ValueError(
        f"{name} has shape {shape}, which does not match y of shape {target}. Give one value, or "
        "one for each observation."
    )


def _checked_matrix(given: np.ndarray, name: str, present: Any) -> tuple[np.ndarray, Any]:
    """The `values` and `variances` of its `Covariance`. `given` may be overwritten."""
    values, kept = given, np.arange(len(given))
    if present is not None and name == "sigma":
        kept = np.flatnonzero(present)
        values = values[np.ix_(kept, kept)]
    spread = np.sqrt(np.abs(np.diag(values)))
    exact = np.isfinite(values).all() and scipy.linalg.issymmetric(values)
    if not exact and (bad := ~(np.abs(values - values.T) <= 1e-6 * spread * spread[:, None])).any():
        row, column = kept[list(np.unravel_index(np.argmax(bad), bad.shape))]
        raise ValueError(
            f"The matrix {name} must be finite and symmetric, but is not at position ({row}, {column})."
        )
    try:
        if exact and name == "sigma" and present is None:
            variances = np.diag(values).copy()
            return factored(values), variances
        factored(float_copy(values))
    except np.linalg.LinAlgError:
        raise ValueError(
            f"The matrix {name} must be positive definite. Look for a zero on its diagonal, or for "
            "observations that are perfectly correlated."
        ) from None
    return given, None


def _read_groups(groups: ArrayLike, data: Data) -> tuple[np.ndarray, tuple[Any, ...]]:
    groups = np.broadcast_to(like_y(np.asarray(groups), "noise_groups", data), data.y.shape)
    numbers, labels = numbered(groups, data.present, "noise_groups")
    counts = np.bincount(numbers.ravel() if data.present is None else numbers[data.present])
    if len(labels) > MAX_GROUPS:
        raise ValueError(f"noise_groups has {len(labels):,} labels; the limit is {MAX_GROUPS:,}.")
    if counts.min() < 2:
        raise ValueError(
            f"noise_groups: the group {labels[counts.argmin()]!r} has one observation, "
            "too few to estimate its noise. Merge it with another."
        )
    return numbers, labels
