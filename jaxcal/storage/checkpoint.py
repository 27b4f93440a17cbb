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
from jaxcal.storage.archive import Archive, Record, as_archive, damaged, join_arrays
from jaxcal.storage.drafts import FilePath, replacing

_KIND = "checkpoint"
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


def read_archives(path: FilePath, file: BinaryIO) -> list[Archive]:
    """Those of a log, or else the one that `file` is."""
    if file.read(len(_LOG)) != _LOG:
        return [archive.read_from(file, path)]
    content, archives = file.read(), []
    end = 0
    while True:
        begin = end + _LENGTH
        end = begin + int.from_bytes(content[end:begin], "little")
        try:
            archives.append(archive.read_from(io.BytesIO(content[begin:end]), path))
        except ValueError:
            # The first is written whole. A later one may have been cut short, and is done again.
            if not archives:
                raise
            return archives


def read_progress(path: FilePath, archives: list[Archive]) -> Progress | None:
    """What a checkpoint's `archives` hold. None if they are a saved result."""
    varied: tuple[str, ...] = ()
    cells: dict[Labels, list[Cell]] = {}
    done: dict[Labels, int] = {}
    for header, arrays in archives:
        if header.get("kind") != _KIND:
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


def _joined(parts: list[Cell]) -> Cell:
    rows = {name: np.concatenate([part.rows[name] for part in parts]) for name in parts[0].rows}
    return parts[0]._replace(rows=rows)


class Checkpoint:
    """A checkpoint in use. Only the first process touches the file."""

    def __init__(self, path: FilePath, varied: tuple[str, ...]) -> None:
        self.path = Path(path)
        self.varied = varied
        content = _content(self.path)
        archives = [] if content is None else read_archives(self.path, io.BytesIO(content))
        found = read_progress(self.path, archives) if archives else Progress(varied, {})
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
                self._write_frame(file, [*self._whole(), part])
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
                archive.write_archive(self.path, *self._archived(self._whole()))

    def _whole(self) -> list[Record]:
        return [
            {"labels": labels, "begin": 0, **cell._asdict()} for labels, cell in self.cells.items()
        ]

    def _archived(self, cells: list[Record]) -> Archive:
        return as_archive(_KIND, "progress", {"varied": self.varied, "cells": cells})

    def _write_frame(self, file: BinaryIO, cells: list[Record]) -> None:
        frame = io.BytesIO()
        archive.write_to(frame, *self._archived(cells))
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
