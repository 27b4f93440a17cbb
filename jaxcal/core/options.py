"""The options that every entry point takes."""

from __future__ import annotations

from typing import Any, TypeVar

from jaxcal.core.arrays import as_count, check_choice

DEFAULT_STEPS = 2_000

Options = TypeVar("Options")


def read_options(kind: type[Options], given: dict[str, Any], caller: str) -> Options:
    known = kind._fields  # type: ignore[attr-defined]
    for name in given.keys() - set(known):
        raise TypeError(f"{caller} has no option {name!r}. It passes on {', '.join(known)}.")
    return kind(**given)


def check_common(options: Any, default_steps: int = DEFAULT_STEPS) -> int:
    """Check the options that every entry point takes. Returns the limit on steps."""
    check_choice(options.nan_policy, "nan_policy", ("raise", "omit"))
    check_choice(options.dtype, "dtype", ("float64", "float32"))
    as_count(options.seed, "seed", least=0, most=2**32 - 1)
    return default_steps if options.max_steps is None else as_count(options.max_steps, "max_steps")
