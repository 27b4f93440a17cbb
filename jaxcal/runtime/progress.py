"""Progress, which shows once work has run for two seconds: as a bar, or in a log as a few lines."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax
from tqdm.auto import tqdm

_DELAY = 2  # seconds
_PARTS = 4  # of the work, after each of which a log gets a line


class _Lines(contextlib.AbstractContextManager[Any]):
    """In place of a bar, for a file or a pipe, where no line can be written over."""

    def __init__(self, total: int | None, label: str, delay: float) -> None:
        self.total = total
        self.label = label
        self.delay = delay
        self.began = time.monotonic()
        self.done = 0
        self.shown = -1  # the parts that were done at the last line

    def update(self, count: int) -> None:
        self.done += count
        parts = _PARTS * self.done // self.total if self.total else 0
        if parts > self.shown and time.monotonic() - self.began >= self.delay:
            self.shown = parts
            self._write(f"{self.done}/{self.total}" if self.total else "running")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self.total and self.shown >= 0 and kind is None:
            self._write("done")

    def _write(self, state: str) -> None:
        elapsed = tqdm.format_interval(time.monotonic() - self.began)
        with contextlib.suppress(OSError):  # a full disk or a broken pipe must not end the work
            print(f"{self.label}: {state} after {elapsed}", file=sys.stderr, flush=True)


def progress_bar(
    count: int | None, progress: bool | None, label: str, **style: str
) -> _Lines | tqdm:
    stream = sys.stderr
    delay = 0 if progress else _DELAY
    is_unwanted = progress is False or os.environ.get("TQDM_DISABLE") or jax.process_index() > 0
    if is_unwanted or stream is None or getattr(stream, "closed", False):
        return tqdm(disable=True)
    # A notebook's stream is no terminal, but writes over a line as one does.
    in_notebook = type(stream).__module__.startswith("ipykernel")
    if in_notebook or (hasattr(stream, "isatty") and stream.isatty()):
        return tqdm(total=count, desc=label, delay=delay, leave=False, disable=False, **style)
    return _Lines(count, label, delay)


@contextlib.contextmanager
def clock(progress: bool | None, label: str) -> Iterator[None]:
    """Show the time taken by one solve, whose length is not known in advance."""
    finished = threading.Event()

    def tick() -> None:
        while not finished.wait(1):
            bar.update(0)

    with progress_bar(None, progress, label, bar_format="{desc}: {elapsed}") as bar:
        bar.update(0)
        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            finished.set()
            ticker.join()
