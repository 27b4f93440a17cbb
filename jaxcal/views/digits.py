"""Numbers as text, with no more digits than their errors warrant."""

from __future__ import annotations

import decimal
import math
from typing import Any

_CONTEXT = decimal.Context(prec=30)  # the user's own context may be coarser
_FLOAT_DIGITS = 17


def rounded(value: Any, error: Any) -> str:
    """`value`, to the place of the second significant digit of `error`.

    Examples:
        >>> rounded(-18.414851, 0.139248), rounded(2.50293e-12, 1.04e-14)
        ('-18.41', '2.503e-12')
    """
    if isinstance(value, complex):
        real, imaginary = rounded(value.real, error.real), rounded(value.imag, error.imag)
        return f"{real}{'' if imaginary.startswith('-') else '+'}{imaginary}j"
    if not math.isfinite(value) or not 0 < error < math.inf:
        return f"{value + 0.0:.{15 if error == 0 else 6}g}"
    exact = decimal.Decimal(float(value))
    place = int(f"{error:.1e}".partition("e")[2]) - 1  # after rounding, as 0.0996 becomes 0.10
    if exact:
        place = max(place, exact.adjusted() + 1 - _FLOAT_DIGITS)
    number = _CONTEXT.plus(_CONTEXT.quantize(exact, decimal.Decimal(f"1e{place}")))
    size = number.adjusted()
    if size >= -5 and (size < 6 or place <= 0):
        return f"{number:f}"
    return f"{number:e}" if number else "0"


def percent(level: float) -> str:
    """The level of an interval, such as 95% or 99.73%."""
    return f"{100 * level:.10g}%"


def correlation(value: float) -> str:
    """With enough decimals to tell it from 1."""
    gap = max(1 - abs(value), 1e-8)
    return f"{value:+.{max(3, math.ceil(-math.log10(gap)) + 1)}f}"
