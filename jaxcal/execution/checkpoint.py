"""Running a batch so that it can be killed and resumed."""

from __future__ import annotations

import contextlib
import json
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxcal.execution.archive import read_archive, write_archive
from jaxcal.execution.batches import Batch, progress_bar, segments, store

_KIND = "checkpoint"


def solve_with_checkpoint(
    batch: Batch, path: Any, settings: dict[str, Any], progress: bool | None, label: str
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """As `solve_many`, for members that return a dict of arrays, with progress kept in `path`.

    Code cannot be compared across processes and versions, but its results can. So a checkpoint is
    taken as this study's if the `settings` agree, and its first replications come out again.
    """
    path, settings = Path(path), json.loads(json.dumps(settings))
    if not path.parent.is_dir():
        raise ValueError(
            f"checkpoint: the folder {str(path.parent)!r} does not exist. Create it first."
        )
    results, done = _resume(batch, path, settings) if path.exists() else (None, 0)
    saved, next_save = done, 0.0

    def save() -> None:
        nonlocal saved, next_save
        began = time.monotonic()
        if results is not None and done > saved and jax.process_index() == 0:
            arrays = {
                name: values[:done] for name, values in {"status": results[0], **results[1]}.items()
            }
            write_archive(path, {"kind": _KIND, "settings": settings}, arrays)
        # Each write is of everything so far, so writes thin out to a twentieth of the time.
        saved, next_save = done, began + 20 * (time.monotonic() - began)

    try:
        with (
            progress_bar(batch.count, done, progress, label) as bar,
            contextlib.closing(segments(batch, done)) as parts,
        ):
            for begin, part in parts:
                results = store(results, part, begin, batch.count)
                done = begin + len(part[0])
                bar.update(len(part[0]))
                if time.monotonic() >= next_save:
                    save()
    finally:
        save()
    return results


def _resume(batch: Batch, path: Path, settings: dict[str, Any]) -> tuple[Any, int]:
    header, arrays = read_archive(path)

    def refuse(reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {str(path)!r} belongs to another study: {reason}. It was left as it "
            "is. Give another path, or delete it to start again."
        )

    if header.get("kind") != _KIND:
        raise refuse("it is a saved result")
    for name, value in settings.items():
        if header["settings"].get(name) != value:
            raise refuse(f"its {name} differs")
    stored = arrays.pop("status"), arrays
    with contextlib.closing(segments(batch)) as parts:
        _, again = next(parts)
    if jax.tree.structure(again) != jax.tree.structure(stored) or not _agree(
        again, stored, batch.problem.model.dtype
    ):
        raise refuse("its results are not those of this model, these inputs and these options")
    return store(None, stored, 0, batch.count), len(stored[0])


def _agree(again: Any, stored: Any, dtype: str) -> bool:
    size = min(len(again[0]), len(stored[0]))
    good = (again[0][:size] == 0) & (stored[0][:size] == 0)
    if np.mean(again[0][:size] == stored[0][:size]) < 0.9:
        return False
    for name, old in stored[1].items():
        new, old = again[1][name][:size][good], old[:size][good]
        # Rounding differs between machines, so estimates need agree only far within their errors.
        errors = stored[1].get(name.replace("value", "stderr"), stored[1][name])[:size][good]
        slack = (1e-6 if dtype == "float64" else 1e-1) * np.nan_to_num(np.abs(errors), posinf=0)
        if new.shape != old.shape or not np.isclose(new, old, 1e-9, slack, equal_nan=True).all():
            return False
    return True
