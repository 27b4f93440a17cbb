"""How the runs of the simulator are shared among the stages of a search."""

from __future__ import annotations

import dataclasses
import math

import jax

from jaxcal.numerics.sizes import power_of_two_below

DEFAULT_RUNS = 10**6
LEAST_RUNS = 4000
MOST_RUNS = 10**8

_UNIT = 16  # every number of points is a multiple of it
_RUNS_PER_HIT = 4000
_WANTED_ERROR = 0.03  # of a probability, with the default number of runs


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Budget:
    runs: int  # the most, for one probability or quantile
    point_cost: int  # the runs that one point of the gradient takes

    @property
    def wanted_error(self) -> float:
        """The relative error at which a search stops early."""
        return _WANTED_ERROR * math.sqrt(min(1, DEFAULT_RUNS / self.runs))

    @property
    def scouts(self) -> int:
        """The widened draws that look for ways into the event."""
        return _size(min(self.runs / 8, 2**14))

    @property
    def chains(self) -> int:
        return _size(min(self.runs / 128, 2**10))

    @property
    def chain_steps(self) -> int:
        return min(64, self.runs // (6 * self.chains))

    @property
    def importance_draws(self) -> int:
        return _size(max(min(self.runs / 3, 2**16), self.runs / 15))

    @property
    def least_hits(self) -> float:
        """The fewest draws that may carry the importance sample's sum.

        Subset simulation is about as exact as that many, so it takes the part where they are fewer.
        """
        return max(2, self.runs / _RUNS_PER_HIT)

    @property
    def population(self) -> int:
        """The points at each level of subset simulation."""
        return _size(min(self.runs / 100, 2**16))

    @property
    def gradient_points(self) -> int:
        return _size(min(self.runs / (8 * self.point_cost), 2**13))

    @property
    def for_search(self) -> int:
        """The runs that the gradient leaves."""
        return self.runs - min(self.gradient_points * self.point_cost, self.runs // 5)

    @property
    def for_importance(self) -> int:
        """The runs to find a proposal and to draw from it."""
        return self.scouts + self.chains * self.chain_steps + self.importance_draws


def _size(most: float) -> int:
    """A number with three significant bits, so that large blocks divide it."""
    unit = max(_UNIT, power_of_two_below(most / 4))
    return unit * max(1, math.floor(most / unit))
