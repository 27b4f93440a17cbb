"""Running a batch so that it can be killed and resumed."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcal.core.protocol import Problem
from jaxcal.core.status import Status
from jaxcal.runtime import devices
from jaxcal.runtime.batches import Batch, segments, store
from jaxcal.runtime.progress import progress_bar
from jaxcal.storage.archive import damaged, read_archive, write_archive

CHECKPOINT = "checkpoint"
_WITNESSES = 3  # converged replications that must come out again


def solve_with_checkpoint(
    batch: Batch, path: Any, settings: dict[str, Any], progress: bool | None, label: str
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """As `solve_many`, for members that return a dict of arrays, with progress kept in `path`.

    Code cannot be compared across processes and versions, but its results can. So a checkpoint is
    taken as this study's if the `settings` agree, and its first replications come out again.
    """
    # As text, NaN equals itself and infinity is valid JSON.
    path, settings = Path(path), {name: json.dumps(value) for name, value in settings.items()}
    content = _content(path)
    results, done = (None, 0) if content is None else _resume(batch, path, content, settings)
    del content
    saved, next_save = done, 0.0

    def save() -> None:
        nonlocal saved, next_save
        began = time.monotonic()
        if results is not None and done > saved and jax.process_index() == 0:
            arrays = {
                name: values[:done] for name, values in {"status": results[0], **results[1]}.items()
            }
            write_archive(path, {"kind": CHECKPOINT, "settings": settings}, arrays)
        # Each write is of everything so far, so writes thin out to a twentieth of the time.
        saved, next_save = done, began + 20 * (time.monotonic() - began)

    try:
        with (
            progress_bar(batch.count, done, progress, label) as bar,
            _segments(batch, done) as parts,
        ):
            for begin, part in parts:
                results = store(results, part, begin, batch.count)
                done = begin + len(part[0])
                bar.update(len(part[0]))
                if time.monotonic() >= next_save:
                    save()
    finally:
        save()
    assert results is not None
    return results


def _segments(batch: Batch, first: int) -> contextlib.closing[Any]:
    """Closed on the way out, so that an interrupt also stops the threads that work ahead."""
    parts: Any = segments(batch, first)
    return contextlib.closing(parts)


def _content(path: Path) -> bytes | None:
    """The file, if there is one, as the first process sees it.

    The others may have another disk, or an older view of it, and all must resume at one place.
    """
    fault, content = "", b""
    if jax.process_index() == 0:
        try:
            if not path.parent.is_dir():
                fault = f"the folder {str(path.parent)!r} does not exist. Create it first."
            elif path.exists():
                content = b"+" + path.read_bytes()  # the mark tells an empty file from none
        except OSError as error:
            fault = f"{str(path)!r} cannot be read: {error.strerror}."
    if fault := devices.from_first(fault.encode()).decode():
        raise ValueError(f"checkpoint: {fault}")
    content = devices.from_first(content)
    return content[1:] if content else None


def _resume(batch: Batch, path: Path, content: bytes, settings: dict[str, str]) -> tuple[Any, int]:
    header, arrays = read_archive(path, content)

    def refuse(reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {str(path)!r} belongs to another study: {reason}. It was left as it "
            "is. Give another path, or delete it to start again."
        )

    if header.get("kind") != CHECKPOINT:
        raise refuse("it is a saved result")
    lengths = {array.shape[:1] for array in arrays.values()}
    if "status" not in arrays or len(lengths) > 1 or not isinstance(header.get("settings"), dict):
        raise damaged(path)
    for name, value in settings.items():
        # A setting that an earlier release did not record is left to the results to tell.
        if header["settings"].get(name, value) != value:
            raise refuse(f"it differs in {name}")
    stored = arrays.pop("status"), arrays
    if not _comes_out_again(batch, stored):
        raise refuse("its results are not those of this model, these inputs and these options")
    return store(None, stored, 0, batch.count), len(stored[0])


def _comes_out_again(batch: Batch, stored: Any) -> bool:
    """Repeat the first replications, and go on past failures, which look alike in any study."""
    witnesses = 0
    with _segments(batch, 0) as parts:
        for begin, part in parts:
            end = min(begin + len(part[0]), len(stored[0]))
            old = _rows(stored, slice(begin, end))
            if not _agree(_rows(part, slice(end - begin)), old, batch.problem):
                return False
            witnesses += np.sum(old[0] == Status.CONVERGED)
            if witnesses >= _WITNESSES or end == len(stored[0]):
                break
    return True


def _rows(results: Any, rows: Any) -> Any:
    return jax.tree.map(lambda array: array[rows], results)


def _agree(again: Any, stored: Any, problem: Problem) -> bool:
    if jax.tree.map(np.shape, again) != jax.tree.map(np.shape, stored):
        return False
    # Rounding differs between machines, and may tip a borderline replication.
    if np.mean(again[0] == stored[0]) < 0.9:
        return False
    good = (again[0] == Status.CONVERGED) & (stored[0] == Status.CONVERGED)
    new, old = _rows((again[1], stored[1]), good)
    share = 1e-6 if problem.model.dtype == "float64" else 1e-1  # of a standard error
    needed = 0.9 if problem.depends_on_path else 1
    for name in old:
        errors = np.nan_to_num(np.abs(old[name.replace("value", "stderr")]), posinf=0)
        same = np.isclose(new[name], old[name], 1e-9, share * errors, equal_nan=True)
        if same.sum() < needed * same.size:
            return False
    return True
