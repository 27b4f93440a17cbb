"""Running examples two at a time, since nearly all of their time is spent compiling."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax

NAMES = (
    "height_weight",
    "spring",
    "heat_rod",
    "spring_ode",
    "experiments",
    "assay",
    "fuel_mass",
    "flood",
    "density_prediction",
    "conditional_expectation",
    "consistency",
)
SCALABLE = ("consistency",)
# These share their compiled programs, so they share a process.
_ASIDE = ("density_prediction", "conditional_expectation")


def run_all(names: Sequence[str], folder: Path | None, large: bool = False) -> Iterator[str]:
    """What each example prints, in order. Without a folder, nothing is drawn."""
    aside = [name for name in names if name in _ASIDE]
    # A second process would find a GPU's memory taken.
    if len(aside) == len(names) or (os.cpu_count() or 1) < 2 or jax.default_backend() != "cpu":
        aside = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pending = {name: pool.submit(run, name, folder) for name in aside}
        for name in names:
            yield pending[name].result() if name in pending else run(name, folder, large)


def run(name: str, folder: Path | None, large: bool = False) -> str:
    heading = f"{'=' * 88}\n{name}"
    if name == "spring_ode" and not importlib.util.find_spec("diffrax"):
        advice = 'It needs diffrax, the ode extra. From a clone: pip install ".[ode]"'
        return f"{heading}: skipped. {advice}\n"
    example = importlib.import_module(f"jaxcal.examples.{name}")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        print(f"{heading}: {(example.__doc__ or '').partition(chr(10))[0]}\n")
        plots = example.main(large) if name in SCALABLE else example.main()
        for title, draw in plots.items():
            if folder is not None:
                from matplotlib import pyplot

                pyplot.switch_backend("agg")  # files only, even where there is a screen
                figure, path = draw(), folder / f"{title}.png"
                figure.savefig(path)
                pyplot.close(figure)
                print(f"\nPlot: {path}")
    return printed.getvalue()
