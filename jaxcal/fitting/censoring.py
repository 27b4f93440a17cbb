"""Observations that are only limits."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxcal.core.arrays import first_position
from jaxcal.numerics.namespace import AnyArray, namespace


class Censoring(NamedTuple):
    """Masks that broadcast to `y`. Where one is true, the value lay below or above `y`."""

    left_censored: AnyArray = None
    right_censored: AnyArray = None

    def sides(self, shape: tuple[int, ...]) -> AnyArray:
        """For each element: −1 if the value lay below, 1 if above, and else 0."""
        left, right = self._masks(shape)
        return right.astype(np.int8) - left.astype(np.int8)

    def is_unsound(self, shape: tuple[int, ...], used: AnyArray) -> AnyArray:
        left, right = self._masks(shape)
        used = used.reshape(shape)
        return (left & right & used).any() | (left | right | ~used).all()

    def check(self, used: np.ndarray) -> None:
        left, right = self._masks(used.shape)
        if (both := left & right & used).any():
            raise ValueError(
                f"left_censored and right_censored are both true at position {first_position(both)}, "
                "but a value lies on one side of its limit."
            )
        if self.is_unsound(used.shape, used):
            names = " and ".join(name for name, mask in self._asdict().items() if np.any(mask))
            raise ValueError(
                f"Every observation is censored, by {names}, so the data hold only limits and no "
                "value. A mask is true only where y is a limit: check that it is not inverted."
            )

    def _masks(self, shape: tuple[int, ...]) -> list[AnyArray]:
        xp = namespace(*self)
        return [xp.broadcast_to(False if mask is None else mask, shape) for mask in self]
