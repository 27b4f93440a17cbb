"""The density contrasts."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from jaxcal.numerics.namespace import AnyArray
from jaxcal.simulation.contrasts.censored_density import CensoredLogOnGrid
from jaxcal.simulation.contrasts.density_matchers import L2OnGrid, LogOnGrid, summary_size
from jaxcal.simulation.contrasts.log_at_points import LogAtPoints
from jaxcal.simulation.contrasts.moments import no_spread
from jaxcal.simulation.contrasts.protocol import Builtin, Fault, Matcher, Sample, as_numbers

MAX_OUTPUTS = 8


@dataclasses.dataclass(frozen=True)
class Density(Builtin):
    bandwidth: Any = None
    smoothing: str = "both"
    set_by_data = True
    by_quantiles = True  # whether the default bandwidth follows the data's quantiles

    def __post_init__(self) -> None:
        if self.smoothing not in ("both", "simulation"):
            raise ValueError(f"smoothing must be 'both' or 'simulation', not {self.smoothing!r}.")
        if self.bandwidth is not None:
            object.__setattr__(self, "bandwidth", as_numbers(self.bandwidth, "bandwidth"))
            if np.min(self.bandwidth) <= 0:
                raise ValueError(f"bandwidth must be positive, or None, not {self.bandwidth!r}.")

    def __repr__(self) -> str:
        given = [f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        shown = ", ".join(f"{f.name}={getattr(self, f.name)!r}" for f in given)
        return f"{type(self).__name__}({shown})"

    @property
    def least_default_m(self) -> int:
        return 100_000 if self.smoothing == "simulation" else 0  # whose bandwidth follows m

    @property
    def matches_in_numpy(self) -> bool:
        return self.smoothing == "both"

    def under_asinh(self) -> Density:
        """This contrast with a warp that does not follow the data's quantiles."""
        variant = _LogUnderAsinh if isinstance(self, LogDensity) else _L2UnderAsinh
        return variant(self.bandwidth, self.smoothing)

    def published_risk(self, sample: Sample) -> Matcher:
        return dataclasses.replace(self, smoothing="simulation").match(sample)

    def width(self, d: int) -> int:
        return 4 if d == 1 else 8 * d * (d - 1)

    def summary_size(self, n: int, d: int) -> int:
        return summary_size(d, self.smoothing == "simulation")

    def faults(self, y: AnyArray) -> list[Fault]:
        return [no_spread((y == y[0]).all(axis=0).any())]

    def check_shape(self, n: int, d: int) -> None:
        if d > MAX_OUTPUTS:
            raise ValueError(
                f"y has {d} outputs, but a density contrast takes {MAX_OUTPUTS} at most. Use Moments, "
                "or fewer outputs. If y is a row of observations, pass it as a vector."
            )
        if np.shape(self.bandwidth) not in ((), (d,)):
            raise ValueError(f"bandwidth must be one number, or one for each of the {d} outputs.")


@dataclasses.dataclass(frozen=True, repr=False)
class LogDensity(Density):
    """`Ψ(ρ, y) = −log ρ(y)`: match the density in the Kullback–Leibler sense. The default.

    Args:
        bandwidth: The kernel's standard deviation, in the units of `y`. By default it follows
            the spacing of the data's quantiles, so that `y` and `log y` give about the same.
        smoothing: `"both"` smooths the data and the simulation alike, which removes the bias of
            smoothing. `"simulation"` is the estimator as published by Rachdi, Fort and Klein (2013).
    """

    kind = "log_density"

    def match(self, sample: Sample) -> Matcher:
        if self.smoothing == "simulation":
            return LogAtPoints(sample, self.bandwidth)
        if sample.caps is not None and sample.y.shape[1] == 1:
            return CensoredLogOnGrid(sample, self.bandwidth, self.by_quantiles)
        return LogOnGrid(sample, self.bandwidth, False, self.by_quantiles)

    def summary_size(self, n: int, d: int) -> int:
        # The sum at each observation goes over a window of cells, with their moments.
        return super().summary_size(n, d) if self.smoothing == "both" else 2**18 + n

    def block_size(self, n: int) -> int:
        if self.smoothing == "both":
            return super().block_size(n)
        # Each block is summed at every observation, so blocks must grow with n to stay linear.
        return min(max(256 * n, 2**18), 2**21)


@dataclasses.dataclass(frozen=True, repr=False)
class L2Density(Density):
    """`Ψ(ρ, y) = ‖ρ‖² − 2ρ(y)`: match the density in the L² sense, which resists outliers.

    Args:
        bandwidth: As for `LogDensity`.
        smoothing: As for `LogDensity`. `"simulation"` takes two outputs at most.
    """

    kind = "l2_density"

    def match(self, sample: Sample) -> Matcher:
        published = self.smoothing == "simulation"
        return L2OnGrid(sample, self.bandwidth, published, self.by_quantiles)


class _LogUnderAsinh(LogDensity):
    by_quantiles = False


class _L2UnderAsinh(L2Density):
    by_quantiles = False
