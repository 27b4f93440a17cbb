"""The values that pass between a fit's objective and its family."""

from __future__ import annotations

from typing import NamedTuple

from jaxcal.fitting.pool import Pool
from jaxcal.numerics.namespace import AnyArray, namespace


class Observed(NamedTuple):
    """One data set, as its family sees it."""

    y: AnyArray  # flat, and on the scale of the model's output
    shape: tuple[int, ...]
    used: AnyArray  # the elements that are present and have some weight; None if all are
    free: int  # the number of free parameters
    multiplicity: AnyArray = None  # how often each element counts in a bootstrap replicate
    pool: Pool = Pool()

    @property
    def parts(self) -> int:
        """The real numbers in one element."""
        return 2 if self.y.dtype.kind == "c" else 1

    @property
    def used_parts(self) -> AnyArray:
        """Which of the whitened residuals count."""
        if self.used is None:
            return namespace(self.y).ones(self.y.size * self.parts, bool)
        return self.for_each_part(self.used)

    @property
    def used_count(self) -> AnyArray:
        count = self.y.size if self.used is None else self.used.sum()
        return namespace(self.y, count).asarray(count * self.parts, self.y.real.dtype)

    def for_each_part(self, values: AnyArray) -> AnyArray:
        """A value of each element, repeated for its imaginary part."""
        return namespace(values).tile(values, self.parts)


class Curve(NamedTuple):
    fitted: AnyArray  # flat
    columns: AnyArray  # the unweighted sensitivities, a row for each free parameter


class Weighting(NamedTuple):
    """A fit's nuisance: what is estimated beside the parameters. None where it does not apply."""

    weights: AnyArray = None  # those that follow from the fitted values
    levels: AnyArray = None  # each group's noise level, a robust loss's scale, or a dispersion
    settled: AnyArray = True  # false in the first round, when nothing has been estimated yet
    odds: AnyArray = None  # (1 + ρ) / (1 − ρ), for AR(1) noise


class Terms(NamedTuple):
    """The objective near a point, as weighted least squares.

    With `J` the transpose of `columns` and `r` the residuals, the gradient is `Jᵀr`, and the
    curvature is `JᵀJ`.
    """

    columns: AnyArray
    residuals: AnyArray
    losses: AnyArray = None  # the terms of the objective, unless they are r² / 2
    size: AnyArray = 0.0  # the sum of squares of the whitened data, whose rounding is in r
    is_standard: bool = False  # whether r has unit variance, however large it may look


class FitDetails(NamedTuple):
    rss: AnyArray
    count: AnyArray  # of the real numbers that were fitted
    dof: AnyArray
    sigma: AnyArray  # one for each noise group, if there are groups
    group_dof: AnyArray
    log_det: AnyArray  # of the whitening
    weighting: Weighting | None = None
    curve: Curve | None = None
    # Only where they apply, or do not follow from the above.
    loglik: AnyArray = None
    deviance: AnyArray = None
    dispersion: AnyArray = None
    rho: AnyArray = None
    joint_rank: AnyArray = None  # the parameters of all data sets, if some are shared
    hat_factor: AnyArray = None  # a root of the curvature's inverse, if not the data's own alone

    @property
    def rank(self) -> AnyArray:
        """The number of parameters that the data determine."""
        return self.count - self.dof if self.joint_rank is None else self.joint_rank
