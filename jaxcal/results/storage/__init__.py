"""Saving and loading results.

A result becomes a record: dicts and lists of plain values and arrays, under the names that
docs/format.md lists. Those names are a promise to later releases, and the classes' own are not.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxcal.results.storage.migrations import migrated
from jaxcal.results.storage.reattach import Code, reattached
from jaxcal.results.storage.records import KINDS
from jaxcal.results.storage.studies import finished_part
from jaxcal.storage import checkpoint
from jaxcal.storage.archive import (
    Record,
    damaged,
    join_arrays,
    read_archive,
    split_arrays,
    write_archive,
)


def save(result: Any, path: str | os.PathLike[str]) -> None:
    """Write `result` to exactly `path`, all or nothing. Code, such as the model, is left out."""
    write_archive(path, *recorded(result))


def recorded(result: Any) -> tuple[Record, dict[str, np.ndarray]]:
    """The header and the arrays that stand for `result`."""
    for name, kind in KINDS.items():
        if isinstance(result, kind.type):
            arrays: dict[str, Any] = {}
            record = split_arrays(kind.write(result), "result", arrays)
            return {"kind": name, "result": record}, arrays
    raise TypeError(f"Only jaxcal's results can be saved, not {type(result).__name__}.")


def from_record(header: Record, arrays: dict[str, np.ndarray]) -> Any:
    return KINDS[header["kind"]].read(migrated(header, join_arrays(header["result"], arrays)))


def load(
    path: str | os.PathLike[str],
    model: Callable[..., Any] | None = None,
    *,
    weights: Callable[[Any], Any] | None = None,
    inputs: Any = None,
    contrast: Any = None,
    start: Any = None,
    x: Any = None,
) -> Any:
    """Read a result that `save` wrote, or the finished part of a checkpoint. Nothing in it is run.

    Estimates, errors, Wald intervals, `derive` and the report need only the file. A file holds no
    code, so the other arguments bring that back. Each is checked against the stored result.

    Args:
        path: The file.
        model: The model or simulator, for `predict`, profiles, bootstraps and the like. The result
            of `fit_linear` needs none.
        weights: The function of the fitted values, if the fit had one.
        inputs: The calibration's `inputs`, if they hold a sampler or a distribution that is not
            one of SciPy's.
        contrast: The calibration's contrast, if it is `Moments` or your own.
        start: The original `start`, if it is built of your own classes. Only its structure is used.
        x: Likewise, the original `x`.

    Raises:
        ValueError: If the file is damaged or of a newer format, or if the code that is given does
            not reproduce the result.

    Examples:
        >>> import pathlib, tempfile, jaxcal as jc
        >>> fit = jc.fit_linear([[1, 0], [1, 1], [1, 2], [1, 3]], [1.1, 2.9, 5.1, 6.9])
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     fit.save(pathlib.Path(folder, "line.jaxcal"))
        ...     jc.load(pathlib.Path(folder, "line.jaxcal")).theta.round(2)
        array([1.06, 1.96])
    """
    header, arrays = ({}, {}) if checkpoint.is_log(path) else read_archive(path)
    progress = None
    if not header or header.get("kind") == checkpoint.CHECKPOINT:
        progress = checkpoint.read_progress(path, Path(path).read_bytes())
    try:
        result = from_record(header, arrays) if progress is None else finished_part(progress)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise damaged(path) from error
    return reattached(result, Code(model, weights, inputs, contrast, start, x))
