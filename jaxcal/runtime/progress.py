"""Progress bars, which appear once work has run for two seconds."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
from tqdm.auto import tqdm


def progress_bar(
    count: int | None, done: int, progress: bool | None, label: str, **style: Any
) -> tqdm:
    hidden = progress is False or jax.process_index() > 0
    delay = 0 if progress else 2
    return tqdm(
        total=count, initial=done, desc=label, delay=delay, disable=hidden, leave=False, **style
    )


@contextlib.contextmanager
def clock(progress: bool | None, label: str) -> Iterator[None]:
    """Show the time taken by one solve, whose length is not known in advance."""
    finished = threading.Event()

    def tick() -> None:
        while not finished.wait(1):
            bar.update(0)

    with progress_bar(None, 0, progress, label, bar_format="{desc}: {elapsed}") as bar:
        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            finished.set()
            ticker.join()
