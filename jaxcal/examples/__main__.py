"""Run the worked examples, print their reports and save their plots."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import io
from collections.abc import Sequence
from pathlib import Path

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


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m jaxcal.examples", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}")
    parser.add_argument(
        "--folder", type=Path, default="jaxcal-examples", help="for the plots (%(default)s)"
    )
    parser.add_argument(
        "--large", action="store_true", help=f"run {', '.join(SCALABLE)} at a size for a GPU"
    )
    options = parser.parse_args(arguments)
    for name in options.names:
        if name not in NAMES:
            parser.error(f"there is no example {name!r}. Choose from {', '.join(NAMES)}.")
    folder = None
    if importlib.util.find_spec("matplotlib"):
        folder = options.folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"cannot make the folder {folder} ({error.strerror}). Pass --folder.")
    for name in dict.fromkeys(options.names or NAMES):
        print(run(name, folder, options.large), flush=True)
    if folder is None:
        print('No plots: they need Matplotlib, the plot extra. From a clone: pip install ".[plot]"')
    else:
        print(f"The plots are in {folder.resolve()}")


if __name__ == "__main__":
    main()
