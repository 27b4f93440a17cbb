"""The options of a fit, as the user gave them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxcal.fitting.families.law import Law


class FitOptions(NamedTuple):
    sigma: Any = None
    weights: Any = None
    noise_groups: Any = None
    loss: str = "squares"
    family: Any = None
    left_censored: Any = None
    right_censored: Any = None
    sigma_x: Any = None
    priors: Any = None
    correlation: str | None = None
    errors: str | None = None
    clusters: Any = None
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
        names = "sigma", "weights", "noise_groups", "left_censored", "right_censored", "clusters"
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if isinstance(self.family, Law):
            given |= self.family.arrays()
        return given

    def with_given(self, given: dict[str, Any]) -> FitOptions:
        """With other values for some of `of_observations`, or of the options themselves."""
        options = self._replace(**{name: given[name] for name in given.keys() & self._fields})
        of_law = {name: given[name] for name in given.keys() - self._fields}
        return (
            options._replace(family=dataclasses.replace(self.family, **of_law))
            if of_law
            else options
        )

    @property
    def names(self) -> tuple[Any, ...]:
        """The parameters that `priors` names."""
        return tuple(self.priors) if isinstance(self.priors, Mapping) else ()
