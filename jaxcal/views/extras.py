"""Packages that jaxcal can do without, and how to get them."""

from __future__ import annotations

import importlib
from types import ModuleType

_ADVICE = {
    "matplotlib": 'Plots need Matplotlib, the plot extra. From a clone: pip install ".[plot]"',
    "pandas": "to_frame needs pandas. Install it with: pip install pandas",
}


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(_ADVICE[package], name=package) from error
