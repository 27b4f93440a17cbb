"""The noise of least squares: what is known of it, and the whitening that follows."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from jax import Array

from jaxcal.core.arrays import (
    as_array,
    check_choice,
    first_position,
    float_copy,
    on_device,
    squeezed,
)
from jaxcal.numerics.namespace import namespace
from jaxcal.runtime.fingerprint import KeyedCode, fingerprint
from jaxcal.runtime.tracing import precision

MAX_COVARIANCE = 20_000
MAX_GROUPS = 1_000


class NoiseForm(NamedTuple):
    known: bool = False  # from `sigma`, rather than `weights`
    matrix: bool = False
    function: KeyedCode | None = None
    groups: int = 0
    loss: str = "squares"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    form: NoiseForm = dataclasses.field(metadata={"static": True})
    values: Any = None  # `sigma` or `weights`: broadcastable to y, or a matrix
    groups: Any = None  # the number of each observation's group, broadcastable to y
    # Set where checking a covariance has factored it in place, so that one matrix serves for both.
    # `values` then has the Cholesky factor on and below its diagonal, and the covariance above.
    variances: Any = None

    @property
    def given(self) -> Any:
        """`values`, as they were before any factoring."""
        if self.variances is None:
            return self.values
        xp = namespace(self.values)
        above = xp.triu(self.values, 1)
        return above + above.T + xp.diag(self.variances)

    def kept(self, y: Any, per_fit: bool = False) -> Any:
        """`y` with NaN for the observations that a weight of zero drops."""
        if self.values is None or self.form.known or self.form.matrix:
            return y
        xp = namespace(y, self.values)
        lacking = tuple(range(per_fit, per_fit + y.ndim - self.values.ndim))
        return xp.where(xp.expand_dims(self.values == 0, lacking), np.nan, y)


class Whitener(NamedTuple):
    """Maps the elements of `y` to real numbers with independent, equal noise."""

    used: Any  # None if all are
    weights: Any  # 1 / standard deviation, or None
    lower: Any  # the covariance's Cholesky factor in the lower triangle, or None

    def __call__(self, values: Any) -> Any:
        """Whiten along the last axis. Imaginary parts follow the real ones."""
        xp = namespace(values, *self)
        if values.dtype.kind == "c":
            return xp.concatenate([self(values.real), self(values.imag)], axis=-1)
        if self.weights is not None:
            values = values * self.weights
        if self.used is not None:
            values = xp.where(self.used, values, 0)
        if self.lower is None:
            return values
        linalg = scipy.linalg if xp is np else jax.scipy.linalg
        # LAPACK reads by columns, so the transposes spare it a copy of the factor.
        return linalg.solve_triangular(self.lower.T, values.T, trans="T").T

    def colour(self, white: Array) -> Array:
        """The inverse, for one real vector."""
        values = white if self.lower is None else jax.numpy.tril(self.lower) @ white
        return values if self.weights is None else values / self.weights

    def scaled(self, factor: Any) -> Whitener:
        if self.lower is not None:
            return self._replace(lower=self.lower / factor)
        return self._replace(weights=factor * (1 if self.weights is None else self.weights))

    def log_det(self, size: int) -> Any:
        xp = namespace(*self)
        if self.lower is not None:
            return -xp.log(xp.diag(self.lower)).sum()
        if self.weights is None:
            return np.float64(0)
        logs = xp.broadcast_to(xp.log(self.weights), size)
        return (logs if self.used is None else xp.where(self.used, logs, 0)).sum()


def whitener(noise: Noise, shape: tuple[int, ...], present: Any) -> Whitener:
    if noise.values is None:
        return Whitener(present, None, None)
    if noise.variances is not None and present is None:
        return Whitener(None, None, noise.values)
    form, values = noise.form, noise.given
    xp = namespace(values, present)
    if form.matrix:
        covariance = values if form.known else xp.linalg.inv(values)
        if present is not None:
            covariance = xp.where(present & present[:, None], covariance, xp.eye(len(present)))
        lower = _factored(float_copy(covariance)) if xp is np else xp.linalg.cholesky(covariance)
        return Whitener(present, None, lower)
    values = xp.broadcast_to(values, shape).ravel()
    if form.known:
        return Whitener(present, 1 / xp.where(values > 0, values, np.nan), None)
    used = values != 0 if present is None else present & (values != 0)
    return Whitener(used, xp.sqrt(xp.where(used, values, 1)), None)


def _factored(matrix: np.ndarray) -> np.ndarray:
    """Overwrite the lower triangle with the Cholesky factor.

    All factoring on the host goes through here, so that a loaded fit keeps every bit.
    """
    return scipy.linalg.cho_factor(matrix.T, overwrite_a=True, check_finite=False)[0].T


def read_noise(
    y: Any,
    present: np.ndarray | None,
    dtype: str | None,
    sigma: Any = None,
    weights: Any = None,
    noise_groups: Any = None,
    loss: str = "squares",
    per_fit: bool = False,
) -> tuple[Noise, tuple[Any, ...]]:
    """Check the noise options against one data set `y`. Also returns the groups' labels."""
    check_choice(loss, "loss", ("squares", "huber", "cauchy"))
    if sigma is not None and weights is not None:
        raise ValueError(
            "Give sigma (known noise) or weights (relative, with the level estimated), not both."
        )
    name, values = ("weights", weights) if sigma is None else ("sigma", sigma)
    function, matrix, groups, labels, variances = None, False, None, (), None
    if callable(sigma):
        raise TypeError(
            "sigma cannot be a function. For noise that depends on the fit, use weights."
        )
    if callable(weights):
        # Without a dtype this is the user's own trace, where nothing is cached.
        function = (
            fingerprint(weights, weights, (y,), dtype) if dtype else KeyedCode(weights, id(weights))
        )
        values = None
    elif values is not None:
        traced = isinstance(values, jax.core.Tracer)
        large = isinstance(values, np.memmap) or (on_device(values) and values.dtype.kind == "f")
        # Before any copy, which for such a matrix would take gigabytes.
        if y.size > MAX_COVARIANCE and _outer_shape(values)[per_fit:] == (y.size, y.size):
            raise ValueError(
                f"{name} is a matrix for {y.size:,} observations; the limit is {MAX_COVARIANCE:,}. "
                "Whiten the data and the model yourself, using the matrix's structure."
            )
        if not traced and not (per_fit and large):
            values = as_array(values, name)
        own = values.shape[per_fit:]
        matrix = y.size > 1 and own == (y.size, y.size)
        if not matrix:
            with precision("float64") if per_fit else contextlib.nullcontext():
                values = values.reshape(values.shape[:per_fit] + aligned(own, y.shape, name))
        if not traced and not per_fit and matrix:
            values, variances = _checked_matrix(values, name, present)
        elif not traced and not per_fit:
            _check_values(values, name, y.shape, present)
    if noise_groups is not None:
        if sigma is not None or matrix:
            raise ValueError(
                "noise_groups estimates a noise level for each group, so it cannot be combined "
                "with sigma or with a matrix of weights."
            )
        groups, labels = _read_groups(noise_groups, y.shape, present)
    form = NoiseForm(sigma is not None, matrix, function, len(labels), loss)
    return Noise(form, values, groups, variances), labels


def _outer_shape(values: Any) -> tuple[int, ...]:
    """The shape that `values` would have as an array, found without making one."""
    if isinstance(values, list | tuple) and values:
        return len(values), *_outer_shape(values[0])
    return tuple(getattr(values, "shape", ()))


def aligned(shape: tuple[int, ...], target: tuple[int, ...], name: str) -> tuple[int, ...]:
    """The shape in which an argument broadcasts to `y`."""
    if squeezed(shape) == squeezed(target):
        return target
    if len(shape) <= len(target) and all(
        own in (1, wanted) for own, wanted in zip(shape[::-1], target[::-1], strict=False)
    ):
        return shape
    raise ValueError(
        f"{name} has shape {shape}, which does not match y of shape {target}. Give one value, or "
        "one for each observation."
    )


def _check_values(values: np.ndarray, name: str, shape: tuple[int, ...], present: Any) -> None:
    bad = ~(np.isfinite(values) & (values > 0 if name == "sigma" else values >= 0))
    if present is not None:
        bad, values = bad & present, np.broadcast_to(values, shape)
    if bad.any():
        where = f" at position {first_position(bad)}" if bad.ndim else ""
        sign = "positive" if name == "sigma" else "non-negative"
        raise ValueError(f"{name} must be {sign} and finite, but it is {values[bad][0]:g}{where}.")


def _checked_matrix(given: np.ndarray, name: str, present: Any) -> tuple[np.ndarray, Any]:
    """The `values` and `variances` of its `Noise`. `given` may be overwritten."""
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
            return _factored(values), variances
        _factored(float_copy(values))
    except np.linalg.LinAlgError:
        raise ValueError(
            f"The matrix {name} must be positive definite. Look for a zero on its diagonal, or for "
            "observations that are perfectly correlated."
        ) from None
    return given, None


def _read_groups(
    groups: Any, shape: tuple[int, ...], present: Any
) -> tuple[np.ndarray, tuple[Any, ...]]:
    groups = np.asarray(groups)
    groups = np.broadcast_to(groups.reshape(aligned(groups.shape, shape, "noise_groups")), shape)
    used = np.ones(shape, bool) if present is None else present
    try:
        labels, numbers, counts = np.unique(groups[used], return_inverse=True, return_counts=True)
        if (labels != labels).any():
            raise TypeError
    except TypeError:
        raise ValueError("noise_groups has missing or mixed labels. Use text or numbers.") from None
    if len(labels) > MAX_GROUPS:
        raise ValueError(f"noise_groups has {len(labels):,} labels; the limit is {MAX_GROUPS:,}.")
    if counts.min() < 2:
        raise ValueError(
            f"noise_groups: the group {labels.tolist()[counts.argmin()]!r} has one observation, "
            "too few to estimate its noise. Merge it with another."
        )
    codes = np.zeros(shape, np.int32)
    codes[used] = numbers
    return codes, tuple(labels.tolist())


def repinned(noise: Noise, y: np.ndarray, dtype: str) -> Noise:
    """`noise`, with its function of the fitted values identified as it is now."""
    function = noise.form.function
    if function is None:
        return noise
    if function.code is None:
        raise ValueError(
            "This needs the weights function, which a saved result does not hold. Load it with "
            "jc.load(path, model=..., weights=...)."
        )
    form = noise.form._replace(function=fingerprint(function.code, function.code, (y,), dtype))
    return dataclasses.replace(noise, form=form)
