"""Running prepared studies, so that they can be killed, resumed and extended."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxcal.api.fit_many import warn_of_members
from jaxcal.api.preparing import Prepared
from jaxcal.core.status import Status
from jaxcal.results.study import SETUP, Study
from jaxcal.runtime.batches import Batch, segments
from jaxcal.runtime.progress import progress_bar
from jaxcal.solve.problem import Problem
from jaxcal.storage.checkpoint import Cell, Checkpoint, Labels, Rows
from jaxcal.storage.drafts import FilePath

_VERIFIED = 3  # converged replications that must be reproduced before a checkpoint is resumed
_REPEATED = 64  # cheap replications that are repeated at a time, to find those
_AGREEING = 0.9  # the share that must agree, where rounding may tip a borderline replication


def open_checkpoint(path: FilePath | None, varied: tuple[str, ...] = ()) -> Checkpoint | None:
    return None if path is None else Checkpoint(path, varied)


def run_studies(
    cells: list[Labels],
    prepared: Callable[[Labels], contextlib.AbstractContextManager[Prepared]],
    total: int,
    checkpoint: Checkpoint | None,
    progress: bool | None,
) -> dict[Labels, Study]:
    """Run each cell in its own context, with one bar and one warning of each kind for all."""
    for labels in cells:
        if checkpoint is not None and labels in checkpoint.cells:
            with prepared(labels) as study:
                _check_progress(study, labels, checkpoint)
    results = {}
    undetermined = 0
    with (
        progress_bar(total, progress, "replications") as bar,
        checkpoint.writing() if checkpoint else contextlib.nullcontext(),
    ):
        for labels in cells:
            with prepared(labels) as study, study.batch.problem.model.in_use():
                rows = _all_rows(study, labels, checkpoint, bar.update)
            results[labels] = study.setup.study(rows)
            undetermined += np.isinf(rows["stderr"]).any(axis=1).sum()  # failures are NaN by now
    counts = sum(np.bincount(study.status, minlength=len(Status)) for study in results.values())
    warn_of_members(np.asarray(counts), undetermined, "replications")
    return results


def _check_progress(study: Prepared, labels: Labels, checkpoint: Checkpoint) -> None:
    """Raise unless whatever the checkpoint holds under `labels` is this study's.

    Code cannot be compared across processes and versions, but its results can. So the settings must
    agree, and the first replications must be reproduced.
    """
    cell = checkpoint.cells[labels]
    for name, value in study.settings.items():
        # A setting that an earlier release did not record is left to the results to tell.
        stored = cell.settings.get(name, value)
        if name == "m" and "null" in (stored, value):
            continue  # so is a default, which may equal the number that the other gives
        if stored != value and json.loads(stored) != json.loads(value):
            raise checkpoint.refusal(f"it differs in {name}")
    if not _reproduces(study.batch, cell):
        raise checkpoint.refusal(
            "its results are not those of this model, these inputs and these options, or today's "
            "estimator no longer reproduces them. It has changed since jaxcal 0.1, as the changelog "
            "explains: for one, calibrations had draws='random'"
        )
    if cell.setup is None:
        checkpoint.cells[labels] = cell._replace(setup=SETUP.write(study.setup))


def _all_rows(
    study: Prepared, labels: Labels, checkpoint: Checkpoint | None, advance: Callable[[int], Any]
) -> Rows:
    count = study.batch.count
    done = 0
    rows: Rows = {}

    def store(part: Rows) -> None:
        nonlocal done
        length = min(len(part["status"]), count - done)
        for name, values in part.items():
            if name not in rows:
                rows[name] = np.empty((count, *values.shape[1:]), values.dtype)
            rows[name][done : done + length] = values[:length]
        done += length
        advance(length)

    if checkpoint and labels in checkpoint.cells:
        store(checkpoint.cells[labels].rows)
    setup = SETUP.write(study.setup)
    with contextlib.closing(_parts(study.batch, done, count)) as parts:
        for part in parts:
            if checkpoint:
                checkpoint.append(labels, done, Cell(study.settings, setup, part))
            store(part)
    return rows


def _parts(batch: Batch, first: int, end: int) -> Generator[Rows]:
    with contextlib.closing(segments(batch, first, end)) as parts:
        for part in parts:
            _, status, results, _ = part.on_host()
            yield {"status": status, **{name: np.asarray(a, float) for name, a in results.items()}}


def _reproduces(batch: Batch, cell: Cell) -> bool:
    """Repeat the first replications, and go on past failures, which look alike in any study."""
    begin = verified = 0
    # Costly replications are repeated no further than they must be.
    step = _REPEATED if batch.problem.workload.in_cache > 1 and batch.problem.work else _VERIFIED
    while verified < _VERIFIED and begin < cell.done:
        for again in list(_parts(batch, begin, min(begin + step, cell.done))):
            end = begin + len(again["status"])
            stored = {name: values[begin:end] for name, values in cell.rows.items()}
            if not _agree(again, stored, batch.problem):
                return False
            verified += np.sum(stored["status"] == Status.CONVERGED)
            begin = end
        step *= 2
    return True


def _agree(again: Rows, stored: Rows, problem: Problem) -> bool:
    if jax.tree.map(np.shape, again) != jax.tree.map(np.shape, stored):
        return False
    if np.mean(again["status"] == stored["status"]) < _AGREEING:
        return False
    good = (again["status"] == Status.CONVERGED) & (stored["status"] == Status.CONVERGED)
    share = 1e-6 if problem.model.dtype == "float64" else 1e-1  # of a standard error
    needed = _AGREEING if problem.workload.depends_on_path else 1
    for name in stored.keys() - {"status"}:
        errors = np.nan_to_num(np.abs(stored[name.replace("value", "stderr")][good]), posinf=0)
        same = np.isclose(again[name][good], stored[name][good], 1e-9, share * errors, True)
        if same.sum() < needed * same.size:
            return False
    return True
