"""The file in which a study, or a grid of them, keeps its finished replications.

While work goes on, the file is a log, to which each chunk is appended as an archive of its own. So
a kill loses nothing that was finished, and a write takes no longer as the file grows. When the work
stops, the log is rewritten as one archive.
"""

from __future__ import annotations

import contextlib
import io
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax
import numpy as np

from jaxcal.runtime import devices
from jaxcal.storage import archive
from jaxcal.storage.archive import Record, damaged, join_arrays, split_arrays
from jaxcal.storage.drafts import FilePath, replacing

CHECKPOINT = "checkpoint"
_LOG = b"jaxcal log\n"
_LENGTH = 8  # bytes before each archive of a log
_SYNC_EVERY = 1.0  # seconds

Labels = tuple[Any, ...]  # a cell's value of each option that is varied
Rows = dict[str, np.ndarray]  # "status" and the results, with a row for each replication


class Cell(NamedTuple):
    """One study's progress."""

    settings: dict[str, str]  # what a call must agree on, as JSON text
    setup: Record | None  # what turns `rows` into a `Study`; format 1 has none
    rows: Rows

    @property
    def done(self) -> int:
        return len(self.rows["status"])


class Progress(NamedTuple):
    varied: tuple[str, ...]  # empty for a single study
    cells: dict[Labels, Cell]  # by their labels


def is_log(path: FilePath) -> bool:
    with Path(path).open("rb") as file:
        return file.read(len(_LOG)) == _LOG


def read_progress(path: FilePath, content: bytes) -> Progress | None:
    """What a checkpoint's `content` holds. None if it is a saved result."""
    varied: tuple[str, ...] = ()
    cells: dict[Labels, list[Cell]] = {}
    done: dict[Labels, int] = {}
    for header, arrays in _archives(path, content):
        if header.get("kind") != CHECKPOINT:
            return None
        try:
            record = _record(header, arrays)
            varied = record["varied"]
            for part in record["cells"]:
                labels = part["labels"]
                cell = Cell(part["settings"], part["setup"], part["rows"])
                lengths = {len(array) for array in cell.rows.values()}
                if lengths != {cell.done} or part["begin"] != done.get(labels, 0):
                    raise ValueError("The rows do not follow on.")
                cells.setdefault(labels, []).append(cell)
                done[labels] = part["begin"] + cell.done
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise damaged(path) from error
    return Progress(varied, {labels: _joined(parts) for labels, parts in cells.items()})


def _record(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Record:
    if header["version"] > 1:
        return join_arrays(header["progress"], arrays)
    cell = {"labels": (), "begin": 0, "setup": None, "rows": arrays}
    return {"varied": (), "cells": [{**cell, "settings": dict(header["settings"])}]}


def _archives(
    path: FilePath, content: bytes
) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    if not content.startswith(_LOG):
        yield archive.read_archive(path, content)
        return
    place = len(_LOG)
    while True:
        begin = place + _LENGTH
        end = begin + int.from_bytes(content[place:begin], "little")
        try:
            yield archive.read_archive(path, content[begin:end])
        except ValueError:
            # The first is written whole. A later one may have been cut short, and is done again.
            if place == len(_LOG):
                raise
            return
        place = end


def _joined(parts: list[Cell]) -> Cell:
    rows = {name: np.concatenate([part.rows[name] for part in parts]) for name in parts[0].rows}
    return parts[0]._replace(rows=rows)


class Checkpoint:
    """A checkpoint in use. Only the first process touches the file."""

    def __init__(self, path: FilePath, varied: tuple[str, ...]) -> None:
        self.path = Path(path)
        self.varied = varied
        content = _content(self.path)
        found = Progress(varied, {}) if content is None else read_progress(self.path, content)
        if found is None:
            raise self.refusal("it is a saved result")
        if found.varied != varied:
            names = [", ".join(names) or "nothing" for names in (found.varied, varied)]
            raise self.refusal(f"it varies {names[0]}, and this one {names[1]}")
        self.cells = found.cells
        self._added: dict[Labels, list[Cell]] = {}
        self._is_log = content is not None and content.startswith(_LOG)
        self._file: BinaryIO | None = None
        self._synced = 0.0

    def refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"The checkpoint {str(self.path)!r} belongs to another study: {reason}. It was left as "
            "it is, and jc.load(path) reads what it holds. Give another path, or delete it to start "
            "again."
        )

    def append(self, labels: Labels, begin: int, cell: Cell) -> None:
        """Add the rows from replication `begin` on."""
        if jax.process_index() > 0:
            return
        self._added.setdefault(labels, []).append(cell)
        if begin:
            cell = Cell({}, None, cell.rows)  # the first part has the rest
        part = {"labels": labels, "begin": begin, **cell._asdict()}
        if self._file is None:
            with replacing(self.path) as file:
                file.write(_LOG)
                self._write_frame(file, [*self._whole(self.cells), part])
            self._file = self.path.open("ab")
            self._is_log = True
            return
        self._write_frame(self._file, [part])
        if time.monotonic() > self._synced + _SYNC_EVERY:
            os.fsync(self._file.fileno())
            self._synced = time.monotonic()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """However this context ends, a log is then rewritten as one archive."""
        try:
            yield
        finally:
            if self._file is not None:
                self._file.close()
            if self._is_log and jax.process_index() == 0:
                while self._added:
                    labels = next(iter(self._added))
                    before = [self.cells[labels]] if labels in self.cells else []
                    self.cells[labels] = _joined(before + self._added.pop(labels))
                archive.write_archive(self.path, *self._parts(self._whole(self.cells)))

    @staticmethod
    def _whole(cells: dict[Labels, Cell]) -> list[Record]:
        return [{"labels": labels, "begin": 0, **cell._asdict()} for labels, cell in cells.items()]

    def _parts(self, cells: list[Record]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        arrays: dict[str, np.ndarray] = {}
        record = split_arrays({"varied": self.varied, "cells": cells}, "progress", arrays)
        return {"kind": CHECKPOINT, "progress": record}, arrays

    def _write_frame(self, file: BinaryIO, cells: list[Record]) -> None:
        frame = io.BytesIO()
        archive.write_to(frame, *self._parts(cells))
        file.write(frame.tell().to_bytes(_LENGTH, "little") + frame.getvalue())
        file.flush()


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
