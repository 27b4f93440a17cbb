"""Progress bars, which appear once work has run for two seconds."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import jax
from tqdm.auto import tqdm


class _Hidden(contextlib.AbstractContextManager[Any]):
    """In place of a bar, which takes as long to make as a small batch does to run."""

    def update(self, count: int) -> None:
        pass

    def __exit__(self, *_: Any) -> None:
        pass


def progress_bar(count: int | None, progress: bool | None, label: str, **style: Any) -> Any:
    if progress is False or jax.process_index() > 0:
        return _Hidden()
    return tqdm(total=count, desc=label, delay=0 if progress else 2, leave=False, **style)


@contextlib.contextmanager
def clock(progress: bool | None, label: str) -> Iterator[None]:
    """Show the time taken by one solve, whose length is not known in advance."""
    finished = threading.Event()

    def tick() -> None:
        while not finished.wait(1):
            bar.update(0)

    with progress_bar(None, progress, label, bar_format="{desc}: {elapsed}") as bar:
        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            finished.set()
            ticker.join()
