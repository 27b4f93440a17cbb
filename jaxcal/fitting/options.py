"""The options of a fit, as the user gave them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike

from jaxcal.core.options import CommonOptions, option_names
from jaxcal.fitting.families.law import Law
from jaxcal.numerics.namespace import PyTree


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FitOptions(CommonOptions):
    sigma: ArrayLike | None = None
    noise_groups: ArrayLike | None = None
    loss: str = "squares"
    family: Any = None
    sigma_x: PyTree = None
    priors: Mapping[Any, Sequence[ArrayLike]] | None = None
    correlation: str | None = None

    @property
    def of_observations(self) -> dict[str, Any]:
        """Those that may have a value for each observation."""
        names = "sigma", "weights", "noise_groups", "left_censored", "right_censored", "clusters"
        given = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        return given | self.of_family

    @property
    def of_family(self) -> dict[str, Any]:
        return self.family.arrays() if isinstance(self.family, Law) else {}

    def with_given(self, given: dict[str, Any]) -> FitOptions:
        """With other values for some of `of_observations`, or of the options themselves."""
        names = option_names(FitOptions)
        changes = {name: given[name] for name in given.keys() & names}
        of_law = {name: given[name] for name in given.keys() - names}
        if of_law:
            changes["family"] = dataclasses.replace(self.family, **of_law)
        return dataclasses.replace(self, **changes)

    @property
    def names(self) -> tuple[Any, ...]:
        """The parameters that `priors` names."""
        return tuple(self.priors) if isinstance(self.priors, Mapping) else ()
