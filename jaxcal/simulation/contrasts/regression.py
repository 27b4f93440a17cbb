"""The contrast for inputs that were all observed."""

from __future__ import annotations

import dataclasses

from jaxcal.numerics.namespace import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Regression:
    """`Ψ(ρ, y) = (y − ρ(x))²`: least squares, whose best feature is `E[Y | X]`.

    Args:
        x: Every input behind each observation, with the observations on the first axis.
    """

    x: PyTree

    def __repr__(self) -> str:
        return "Regression(x)"

    def record(self) -> dict[str, object]:
        """A file holds `x` with the problem."""
        return {"kind": "regression"}
