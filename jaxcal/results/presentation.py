"""What every result can do: print, show as HTML, become a table, plot, save and pickle."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Self

from jaxcal.views import rendering
from jaxcal.views.extras import require
from jaxcal.views.tables import Report, as_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Presentable:
    """The base of every result. Reports, plots and storage know its subclasses, so load late."""

    def __repr__(self) -> str:
        return rendering.as_text(self._report())

    def __reduce__(self) -> tuple[Any, ...]:
        from jaxcal.results.storage import pickling

        return pickling.reduced(self)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # its parts are read-only

    def _repr_html_(self) -> str:
        return rendering.as_html(self._report())

    def to_frame(self) -> DataFrame:
        """The report's table as a pandas DataFrame, with every row and every digit.

        It has a row for each parameter; for `Fits`, a row for each fit; for a `StudyGrid`, a row for
        each cell and parameter.
        """
        return as_frame(self._report())

    def plot(self, kind: str | None = None) -> Figure:
        """Draw the result, and return the Matplotlib figure. This needs the `plot` extra.

        Args:
            kind: For a fit or calibration, `"profile"` draws each parameter's profile instead.
        """
        require("matplotlib")
        from jaxcal.results import plots

        self._attach_code()
        return plots.draw(self, kind)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to a file that `jc.load` reads. The model is not part of it."""
        from jaxcal.results import storage

        storage.save(self, path)

    def _attach_code(self) -> None:
        """In an unpickled result, check and take up the code that came with it."""
        if code := vars(self).get("_unattached"):
            from jaxcal.results.storage import pickling

            pickling.attach_code(self, code)
            vars(self).pop("_unattached", None)

    def _report(self) -> Report:
        from jaxcal.results import reports

        return reports.describe(self)
