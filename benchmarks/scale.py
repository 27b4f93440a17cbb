"""Memory and time at full size and at a tenth of it: `python -m benchmarks.scale`."""

import resource
import subprocess
import sys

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
