"""The values that pass between a fit's objective and its family."""

from __future__ import annotations

from typing import NamedTuple

from jax import Array

from jaxcal.numerics.namespace import AnyArray, namespace


class Observed(NamedTuple):
    """One data set, as its family sees it."""

    y: AnyArray  # flat
    shape: tuple[int, ...]
    present: AnyArray  # None if every element is
    free: int  # the number of free parameters

    @property
    def parts(self) -> int:
        """The real numbers in one element."""
        return 2 if self.y.dtype.kind == "c" else 1

    def for_each_part(self, values: AnyArray) -> AnyArray:
        """A value of each element, repeated for its imaginary part."""
        return namespace(values).tile(values, self.parts)


class Curve(NamedTuple):
    fitted: AnyArray  # flat
    columns: AnyArray  # the unweighted sensitivities, a row for each free parameter


class Weighting(NamedTuple):
    """A fit's nuisance: what is estimated beside the parameters. None where it does not apply."""

    weights: AnyArray = None  # those that follow from the fitted values
    levels: AnyArray = None  # the noise level of each group, or the scale of a robust loss
    settled: AnyArray = True  # false in the first round, when nothing has been estimated yet


class Terms(NamedTuple):
    """The objective near a point, as weighted least squares.

    With `J` the transpose of `columns` and `r` the residuals, the gradient is `Jᵀr`, and the
    curvature is `JᵀJ`.
    """

    columns: Array
    residuals: Array
    losses: Array | None = None  # the terms of the objective, unless they are r² / 2
    size: Array | float = 0.0  # the sum of squares of the whitened data, whose rounding is in r


class FitDetails(NamedTuple):
    rss: AnyArray
    count: AnyArray  # of the real numbers that were fitted
    dof: AnyArray
    sigma: AnyArray  # one for each noise group, if there are groups
    group_dof: AnyArray
    log_det: AnyArray  # of the whitening
    weighting: Weighting | None = None
    curve: Curve | None = None
