"""The options of a fit, as the user gave them."""

from __future__ import annotations

from typing import Any, NamedTuple


class FitOptions(NamedTuple):
    sigma: Any = None
    weights: Any = None
    noise_groups: Any = None
    loss: str = "squares"
    bounds: Any = None
    fixed: Any = ()
    starts: int = 1
    nan_policy: str = "raise"
    max_steps: int | None = None
    seed: int = 0
    dtype: str = "float64"

    @property
    def of_observations(self) -> dict[str, Any]:
        """Those that may have a value for each observation."""
        return {"sigma": self.sigma, "weights": self.weights, "noise_groups": self.noise_groups}
