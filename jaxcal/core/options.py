"""The options that every entry point takes."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, TypeVar

from numpy.typing import ArrayLike

from jaxcal.core.arrays import as_count, check_choice
from jaxcal.core.parameters import Names

DEFAULT_STEPS = 2_000


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class CommonOptions:
    """Those of both fits and calibrations, as the user gave them."""

    weights: Any = None
    left_censored: ArrayLike | None = None
    right_censored: ArrayLike | None = None
    errors: str | None = None
    clusters: ArrayLike | None = None
    bounds: Any = None
    fixed: Names = ()
    starts: int = 1
    nan_policy: str = "raise"
    max_steps: int | None = None
    seed: int = 0
    dtype: str = "float64"

    def __post_init__(self) -> None:
        check_choice(self.nan_policy, "nan_policy", ("raise", "omit"))
        check_choice(self.dtype, "dtype", ("float64", "float32"))
        as_count(self.seed, "seed", least=0, most=2**32 - 1)
        if self.max_steps is not None:
            as_count(self.max_steps, "max_steps")

    @property
    def default_steps(self) -> int:
        return DEFAULT_STEPS

    @property
    def step_limit(self) -> int:
        return self.default_steps if self.max_steps is None else int(self.max_steps)


Options = TypeVar("Options", bound=CommonOptions)


@functools.cache
def option_names(kind: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(kind))


def read_options(kind: type[Options], given: dict[str, Any], caller: str) -> Options:
    known = option_names(kind)  # type: ignore[arg-type]
    for name in given.keys() - set(known):
        raise TypeError(f"{caller} has no option {name!r}. It passes on {', '.join(known)}.")
    return kind(**given)


def options_among(kind: type[Options], arguments: dict[str, Any]) -> Options:
    """From the `locals()` of an entry point that lists its options in its signature."""
    known = option_names(kind)  # type: ignore[arg-type]
    return kind(**{name: arguments[name] for name in known if name in arguments})
