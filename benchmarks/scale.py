"""Memory and time at full size and at a tenth of it: `python -m benchmarks.scale`."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from scipy import stats

import jaxcal as jc
from benchmarks.harness import print_header, print_machine, print_row, seconds, show
from jaxcal.examples import fuel_mass


def fits(count):
    x = np.linspace(0, 4, 64)
    ys = np.random.default_rng(0).normal(size=(count, 64))
    ys *= 0.05
    ys += 2 * np.exp(-x) + 0.5

    def model(x, a, k, c):
        return a * jax.numpy.exp(-k * x) + c

    return lambda: jc.fit_many(model, x, ys, [1, 1, 0], progress=False).stderr


def sampler(m):
    y = stats.norm(1, 2).rvs(1000, random_state=0)

    def draw(key, size):
        return jax.random.normal(key, (size,))

    return lambda: (
        jc.calibrate(
            lambda x, t: t[0] + t[1] * x, y, [0, 1], inputs=draw, m=m, progress=False
        ).stderr
    )


def law(m):
    y = stats.norm(1, 2).rvs(1000, random_state=0)
    options = {"inputs": stats.norm(), "m": m, "progress": False}
    return lambda: jc.calibrate(lambda x, t: t[0] + t[1] * x, y, [0, 1], **options).stderr


def decay(x, a, k):
    return a * jax.numpy.exp(-k * x)


def study(count):
    options = {"noise": 0.05, "replications": count, "progress": False}
    return lambda: jc.study_fit(decay, np.linspace(0, 4, 64), [2, 1], **options).coverage


def grid(cells):
    vary = {"n": [50, 200], "m": np.linspace(2000, 20_000, cells // 2).astype(int)}
    options = {"inputs": stats.expon(), "replications": 100, "vary": vary, "progress": False}

    def run():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "grid.checkpoint")
            return jc.study_grid(
                jc.study_calibration, lambda x, t: t * x, 2.0, checkpoint=path, **options
            )

    return run


def fuel(m):
    options = {
        "inputs": fuel_mass.INPUTS,
        "m": m,
        "progress": False,
        "bounds": {"sigma": (0, None)},
    }
    return lambda: jc.calibrate(fuel_mass.fuel_mass, fuel_mass.MASSES, [17, 0.5], **options).stderr


CASES = {
    "fits": (fits, 10**6, "`fit_many`, rows of 64 points"),
    "sampler": (sampler, 10**8, "`calibrate` with a sampler, m"),
    "law": (law, 10**8, "`calibrate` with a SciPy distribution, m"),
    "study": (study, 10**6, "`study_fit` of 64 points, replications"),
    "grid": (grid, 100, "`study_grid` of 100 calibrations a cell, with a checkpoint, cells"),
    "fuel": (fuel, 10**7, "The fuel calibration, m"),
}


def measure(name, size):
    run = CASES[name][0](size)
    run()
    first_peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(seconds(run)[0], first_peak)


def main():
    print_machine()
    print_header("Work", "Size", "Warm time", "Peak memory of the process")
    for name, (_, full, title) in CASES.items():
        for size in (full // 10, full):
            command = [sys.executable, "-m", "benchmarks.scale", name, str(size)]
            taken, peak = map(float, subprocess.check_output(command, text=True).split())
            print_row(title, f"{size:,}", show(taken), f"{peak / 1e9:.2f} GB")


if __name__ == "__main__":
    measure(sys.argv[1], int(sys.argv[2])) if len(sys.argv) > 1 else main()
