"""A study for every combination of some settings."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from jaxcal.api.calibration_study import prepare_calibration
from jaxcal.api.fit_study import prepare_fit
from jaxcal.api.preparing import Prepared
from jaxcal.api.running import open_checkpoint, run_studies
from jaxcal.api.study import study_calibration, study_fit
from jaxcal.results.grid import StudyGrid, label_of
from jaxcal.results.study import Study
from jaxcal.runtime import programs
from jaxcal.runtime.batches import first_call
from jaxcal.runtime.programs import Call
from jaxcal.storage.checkpoint import Labels
from jaxcal.storage.drafts import FilePath
from jaxcal.views.grids import describe_cell

MAX_CELLS = 10_000
_COMPILED_AHEAD = 12  # programs; any more are compiled when needed, and dropped after their use

_PREPARE: dict[Callable[..., Study], Callable[..., Prepared]] = {
    study_fit: prepare_fit,
    study_calibration: prepare_calibration,
}


def study_grid(
    study: Callable[..., Study],
    /,
    *arguments: Any,
    vary: Mapping[str, Any],
    checkpoint: FilePath | None = None,
    progress: bool | None = None,
    **keywords: Any,
) -> StudyGrid:
    """Run a study for every combination of some of its arguments.

    Each combination is a cell, and equals that study run alone with the same `seed`. So cells that
    differ only in how they estimate see the same data, and their differences are paired. Every cell
    is checked before any runs.

    Args:
        study: `jc.study_fit` or `jc.study_calibration`.
        *arguments: Those of `study`.
        vary: For any keyword of `study`, a list of values, or a dict from labels to values.
        checkpoint: One file for the whole grid, from which the same call resumes. With more
            replications, or more values in `vary`, only what is new is computed.
        progress: Whether to show a bar; by default, after two seconds.
        **keywords: Those of `study` that all cells share.

    Examples:
        >>> import jaxcal as jc
        >>> grid = jc.study_grid(
        ...     jc.study_fit, lambda x, k: k * x, [1, 2, 3], 2.0,
        ...     replications=2000, vary={"noise": [0.1, 0.2]},
        ... )
        >>> print(f"{grid.cell(noise=0.2).rmse / grid.cell(noise=0.1).rmse:.1f}")
        2.0
    """
    if not any(study is known for known in _PREPARE):
        raise TypeError(
            "study_grid takes jc.study_fit or jc.study_calibration itself as its first argument, "
            "and then that function's arguments."
        )
    axes = _read_vary(vary)
    shared = inspect.signature(study).bind_partial(*arguments).arguments.keys() | keywords.keys()
    for name in axes.keys() & shared:
        raise TypeError(f"{name} is given both in vary and for all cells. Give it in one place.")
    varied = tuple(axes)

    def prepare(labels: Labels) -> Prepared:
        own = {name: axes[name][label] for name, label in zip(varied, labels, strict=True)}
        bound = inspect.signature(study).bind(*arguments, **keywords, **own)
        bound.apply_defaults()
        del bound.arguments["checkpoint"], bound.arguments["progress"]
        return _PREPARE[study](**bound.arguments)

    cells = list(itertools.product(*axes.values()))
    file = open_checkpoint(checkpoint, varied)
    # Each cell is prepared anew at each use, so that the data of all are never held together.
    total, last_uses = _compile_ahead(cells, prepare, varied)

    @contextlib.contextmanager
    def prepared(labels: Labels) -> Iterator[Prepared]:
        with _naming(varied, labels), programs.dropped_after(labels in last_uses):
            yield prepare(labels)

    return StudyGrid(varied, run_studies(cells, prepared, total, file, progress), axes)


def _read_vary(vary: object) -> dict[str, dict[Any, Any]]:
    """For each name, its values by their labels."""
    if not isinstance(vary, Mapping) or not vary:
        raise TypeError('vary must be a dict from names to values, such as {"n": [50, 1000]}.')
    axes = {name: _read_axis(name, values) for name, values in vary.items()}
    count = math.prod(map(len, axes.values()))
    if count > MAX_CELLS:
        raise ValueError(f"vary makes {count:,} cells; the limit is {MAX_CELLS:,}. Split the grid.")
    return axes


def _read_axis(name: Any, values: Any) -> dict[Any, Any]:
    if not isinstance(name, str) or name in ("checkpoint", "progress"):
        raise ValueError(f"vary names {name!r}, which is not an argument that can differ by cell.")
    scalar = not isinstance(values, Iterable) or getattr(values, "ndim", 1) == 0
    if scalar or isinstance(values, str | bytes):
        raise TypeError(
            f"vary[{name!r}] must be a list of values, or a dict from labels to values, not "
            f"{values!r}."
        )
    pairs = values.items() if isinstance(values, Mapping) else ((value, value) for value in values)
    axis: dict[Any, Any] = {}
    seen: collections.Counter[Any] = collections.Counter()
    for given, value in itertools.islice(pairs, MAX_CELLS + 1):
        label = label_of(given)
        seen[label] += 1
        if label in axis:
            if axis[label] is value or isinstance(given, str | int | float):
                raise ValueError(f"vary[{name!r}] has {label!r} twice. Give each value once.")
            label = f"{label} #{seen[label]}"
        axis[label] = value
    if not axis:
        raise ValueError(f"vary[{name!r}] is empty. Give it at least one value.")
    return axis


def _compile_ahead(
    cells: list[Labels], prepare: Callable[[Labels], Prepared], varied: tuple[str, ...]
) -> tuple[int, set[Labels]]:
    """Check every cell as far as a trace of its program, and compile the first programs together.

    Returns the number of replications, and the cells after which another program is needed no more.
    """
    ahead: dict[Hashable, tuple[Labels, Call]] = {}
    last_use: dict[Hashable, Labels] = {}
    total = 0
    for labels in cells:
        with _naming(varied, labels):
            batch = prepare(labels).batch
            total += batch.count
            call = first_call(batch)
            if call.key in ahead or call.is_compiled():
                continue
            if len(ahead) < _COMPILED_AHEAD:
                ahead[call.key] = labels, call
                continue
            if call.key not in last_use:
                call.check()
            last_use[call.key] = labels
    errors = programs.compile_together([call for _, call in ahead.values()])
    for (labels, _), error in zip(ahead.values(), errors, strict=True):
        if error is not None:
            with _naming(varied, labels):
                raise error
    return total, set(last_use.values())


@contextlib.contextmanager
def _naming(varied: tuple[str, ...], labels: Labels) -> Iterator[None]:
    """Say which cell an error comes from."""
    try:
        yield
    except Exception as error:
        cell = describe_cell(varied, labels)
        if type(error) in (ValueError, TypeError):
            raise type(error)(f"In the cell {cell}: {error}") from error
        error.add_note(f"In the cell {cell}.")
        raise
