"""How the runs of the simulator are shared among the stages of a search."""

from __future__ import annotations

import dataclasses
import math

import jax

DEFAULT_RUNS = 10**6
LEAST_RUNS = 2000
MOST_RUNS = 10**8
UNIT = 32  # every number of points is a multiple of it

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
        return _size(min(self.runs / 10, 2**14))

    @property
    def chains(self) -> int:
        return _size(min(self.runs / 512, 2**10))

    @property
    def chain_steps(self) -> int:
        return min(64, self.runs // (8 * self.chains))

    @property
    def importance_draws(self) -> int:
        return _size(max(min(self.runs / 3, 2**16), self.runs / 15))

    @property
    def population(self) -> int:
        """The points at each level of subset simulation."""
        return _size(min(self.runs / 100, 2**16))

    @property
    def gradient_points(self) -> int:
        return _size(min(self.runs / (5 * self.point_cost), 2**13))

    @property
    def for_search(self) -> int:
        """The runs that the gradient leaves."""
        return self.runs - min(self.gradient_points * self.point_cost, self.runs // 5)

    @property
    def for_importance(self) -> int:
        """The runs to find a proposal and to draw from it."""
        return self.scouts + self.chains * self.chain_steps + self.importance_draws


def _size(most: float) -> int:
    """A power of two, so that blocks divide it."""
    return max(UNIT, 2 ** math.floor(math.log2(most)))
