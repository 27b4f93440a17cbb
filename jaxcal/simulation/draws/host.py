"""Drawing a distribution by its own code, and refusing one that cannot serve."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

Distribution: TypeAlias = Any  # SciPy's kinds of distribution share no base class

_TRIAL = 7  # draws
_FOREIGN = ("log_prob", "getSample")  # methods of other libraries' distributions


def is_law(value: object) -> bool:
    """Whether `value` draws as one of SciPy's kinds of distribution does."""
    is_kde = hasattr(value, "resample") and hasattr(value, "evaluate")
    return hasattr(value, "rvs") or is_kde or (hasattr(value, "sample") and hasattr(value, "icdf"))


def refuse_foreign_law(value: object, name: str) -> None:
    """Raise for a distribution of a library such as NumPyro, PyTorch or OpenTURNS."""
    library = type(value).__module__.partition(".")[0]
    if library == "scipy" or hasattr(value, "rvs"):
        return
    methods = _FOREIGN if is_law(value) else (*_FOREIGN, "cdf", "ppf")
    if any(callable(getattr(type(value), method, None)) for method in methods):
        raise TypeError(
            f"{name} is {type(value).__name__}, a distribution from {library}, which jaxcal cannot "
            "draw. Pass the same law from scipy.stats, or an array of its draws. If it is written "
            "in JAX, you can also pass jc.keys(), and draw from it in the simulator."
        )


def draw_law(law: Distribution, size: int, random: np.random.Generator) -> np.ndarray:
    """`size` draws, on the first axis. SciPy drops that axis for fewer than two."""
    if hasattr(law, "rvs"):
        own = _shape_of_parameters(law)
        values = law.rvs(size=(size, *own) if own else size, random_state=random)
        # `normal_inverse_gamma` returns its two variables apart.
        return np.stack(values, axis=-1) if isinstance(values, tuple) else np.asarray(values)
    if hasattr(law, "icdf"):
        return np.asarray(law.sample((size,), rng=random))
    values = law.resample(size, random)
    return values[0] if len(values) == 1 else values.T


def check_law(law: Distribution, name: str) -> None:
    subject = f"{name}, which is {law_name(law)},"
    instead = "Check its parameters, or pass an array of draws in its place."
    try:
        values = draw_law(law, _TRIAL, np.random.default_rng(0))
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"{subject} cannot be drawn. {instead} It says: {error}") from error
    if values.shape[:1] != (_TRIAL,) or values.dtype.kind not in "biufO":
        raise ValueError(
            f"{subject} does not give real draws along its first axis: {_TRIAL} of them are "
            f"{values.dtype} of shape {values.shape}. Pass an array of real draws in its place."
        )
    if np.isnan(values.astype(float)).any():
        raise ValueError(f"{subject} draws NaN. Check its parameters.")
    is_counts = hasattr(law, "kwds") and hasattr(law, "pmf") and values.dtype.kind == "i"
    if is_counts and np.any(_loc(law) % 1):
        raise ValueError(
            f"{subject} has a loc that is not a whole number. SciPy cuts its draws to whole numbers, "
            "but not its quantiles. Leave loc out, and add it in the simulator."
        )


def law_name(law: Distribution) -> str:
    family = getattr(law, "dist", law)
    kind = law if isinstance(law, type) else type(law)
    return getattr(family, "name", None) or kind.__name__.removesuffix("_frozen")


def _loc(law: Distribution) -> np.ndarray:
    """That of a frozen discrete law, which comes after its shapes."""
    positional = law.args[law.dist.numargs :]
    return np.asarray(positional[0] if positional else law.kwds.get("loc", 0))


def _shape_of_parameters(law: Distribution) -> tuple[int, ...]:
    """A law with array parameters draws that many numbers at a time."""
    if law_name(law) == "poisson_binom":  # whose one parameter is a vector
        return np.shape(law.mean())
    given = (*getattr(law, "args", ()), *getattr(law, "kwds", {}).values())
    return np.broadcast_shapes(*map(np.shape, given))
