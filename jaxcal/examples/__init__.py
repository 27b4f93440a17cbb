"""Worked examples, one a file: `python -m jaxcal.examples [NAME ...]`.

Each is a short program on the public interface. Its `main` prints the reports, and returns a
function that draws each figure, so that it runs without Matplotlib too.
"""

from collections.abc import Callable
from typing import Any

Plots = dict[str, Callable[[], Any]]
