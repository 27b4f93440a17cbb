"""What every result can do: print, show as HTML, become a table, plot, save and pickle."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from jaxcal.core.model import in_use
from jaxcal.storage import archive
from jaxcal.storage.archive import FORMAT_VERSION, Archive, Record, as_archive, join_arrays
from jaxcal.storage.code import Code, dumps, loads
from jaxcal.storage.fields import Codec
from jaxcal.storage.migrations import migrated
from jaxcal.views import rendering
from jaxcal.views.extras import require
from jaxcal.views.tables import Report, as_frame

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


class Presentable:
    """The base of every result.

    A subclass gives its `_report`, its figure (`_draw`), and its attributes in a file
    (`_stored`). If it holds the user's code or classes, it has `_code` and `_with_code` too.
    """

    _kind: ClassVar[str]  # its name in a file
    _stored: ClassVar[Codec]  # which reads a record as the class's arguments

    def __repr__(self) -> str:
        return rendering.as_text(self._described())

    def __reduce__(self) -> tuple[Any, ...]:
        header, arrays = self._archived()
        code = self._code() | vars(self).get("_unattached", {})
        pickled = {name: dumps(part) for name, part in code.items() if part is not None}
        return _unpickle, (type(self), {"version": FORMAT_VERSION, **header}, arrays, pickled)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.__copy__()  # its parts are read-only

    def _repr_html_(self) -> str:
        return rendering.as_html(self._described())

    def to_frame(self) -> DataFrame:
        """The report's table as a pandas DataFrame, with every row and every digit.

        It has a row for each parameter; for `Fits`, a row for each fit; for a `StudyGrid`, a row for
        each cell and parameter.
        """
        return as_frame(self._described())

    def plot(self, kind: str | None = None) -> Figure:
        """Draw the result, and return the Matplotlib figure. This needs the `plot` extra.

        Args:
            kind: For a fit or calibration, `"profile"` draws each parameter's profile instead.
        """
        require("matplotlib")
        self._attach_pickled_code()
        drawings = self._drawings()
        if kind not in list(drawings):
            known = " or ".join("None" if name is None else f'"{name}"' for name in drawings)
            raise ValueError(f"kind must be {known} for a {self._type_name}, not {kind!r}.")
        with np.errstate(all="ignore"):  # parts that are not finite are left out of the figure
            return drawings[kind]()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result to a file that `jc.load` reads. The model is not part of it."""
        archive.write_archive(path, *self._archived())

    def _report(self) -> Report:
        """Only stored values are used, never the model."""
        raise NotImplementedError

    def _draw(self) -> Figure:
        """It imports `views.plots` itself, since that needs Matplotlib."""
        raise NotImplementedError

    def _drawings(self) -> dict[str | None, Callable[[], Figure]]:
        """The figure for each `kind` of `plot`."""
        return {None: self._draw}

    def _record(self) -> Record:
        return self._stored.write(self)

    @classmethod
    def _from_record(cls, record: Record) -> Self:
        """The result without its code."""
        return cls(**cls._stored.read(record))

    def _code(self) -> dict[str, Any]:
        """The arguments of `load` that this result has a use for; None where a record suffices."""
        return {}

    def _with_code(self, code: Code) -> Self:
        """The result with its code back, once that is seen to reproduce it."""
        return self

    @property
    def _type_name(self) -> str:
        """That of the public class."""
        return self._kind.title().replace("_", "")

    def _described(self) -> Report:
        # A failed or exact fit has NaN and infinite parts, which are printed as they are.
        with np.errstate(all="ignore"):
            return self._report()

    def _archived(self) -> Archive:
        return as_archive(self._kind, "result", self._record())

    def _attach_pickled_code(self) -> None:
        """In an unpickled result, check and take up the code that came with it."""
        if code := vars(self).get("_unattached"):
            vars(self).update(vars(attach(self, Code(**code))))
            vars(self).pop("_unattached", None)


def restore(kind: type[Presentable], header: Record, arrays: dict[str, np.ndarray]) -> Presentable:
    """The result that an archive holds, without its code."""
    return kind._from_record(migrated(header, join_arrays(header["result"], arrays)))


def attach(result: Presentable, code: Code) -> Any:
    """`result` with the user's code, which is checked against it."""
    if code.model is not None and not callable(code.model):
        raise TypeError(f"model must be a function, not {type(code.model).__name__}.")
    for name, given in code._asdict().items():
        if name != "model" and given is not None and name not in result._code():
            raise ValueError(f"The saved {result._type_name} has no use for {name}=.")
    with in_use(code.model):
        return result._with_code(code)


def _unpickle(
    kind: type[Presentable],
    header: Record,
    arrays: dict[str, np.ndarray],
    code: dict[str, bytes | None],
) -> Presentable:
    """Computes nothing, since a pool unpickles on a thread where a fault ends all its work."""
    parts = {name: loads(content) for name, content in code.items()}
    # These are checked against the result when they are first needed.
    later = {name: parts.pop(name, None) for name in ("model", "weights", "family")}
    result = attach(restore(kind, header, arrays), Code(**parts))
    if any(part is not None for part in later.values()):
        vars(result)["_unattached"] = later
    return result
