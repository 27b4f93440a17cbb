"""How often a fit from a naive start finds the best minimum, for jaxcal and for SciPy.

Run from the project's root: python -m benchmarks.minima [--seed 0] [name of a curve ...]

Each curve gets 8 samples of noise, and each sample 5 starts. A run succeeds if it reports
convergence, with a sum of squares within 0.01 variances of the least that any run reached, those
from the true parameters included. SciPy's Levenberg-Marquardt gets 20,000 evaluations, far more
than its default.
"""

import argparse
import functools
import warnings

import jax.numpy as jnp
import numpy as np
from scipy import optimize

import jaxcal as jc
from benchmarks.curves import CURVES

SAMPLES = 8
STARTS = {
    "all ones": lambda truth, random: np.ones_like(truth),
    "near ones": lambda truth, random: random.uniform(0.5, 1.5, len(truth)),
    "powers of 10": lambda truth, random: np.sign(truth) * 10 ** np.log10(abs(truth)).round(),
    "within 3x": lambda truth, random: truth * 3 ** random.uniform(-1, 1, len(truth)),
    "within 10x": lambda truth, random: truth * 10 ** random.uniform(-1, 1, len(truth)),
}


def with_jaxcal(curve, y, start):
    try:
        return jc.fit(functools.partial(curve.model, jnp), curve.x, y, start).rss
    except (jc.ConvergenceError, ValueError):
        return np.inf


def with_scipy(curve, y, start):
    model = functools.partial(curve.model, np)
    try:
        theta, _ = optimize.curve_fit(model, curve.x, y, start, maxfev=20_000)
    except RuntimeError:
        return np.inf
    return np.nan_to_num(np.sum((model(curve.x, *theta) - y) ** 2), nan=np.inf)


TOOLS = {"jaxcal": with_jaxcal, "SciPy": with_scipy}


def samples(curve, seed):
    """Data, each with its starts."""
    random, truth = np.random.default_rng(seed), np.array(curve.truth, float)
    for _ in range(SAMPLES):
        y = curve.model(np, curve.x, *truth) + random.normal(0, curve.noise, len(curve.x))
        yield y, [start(truth, random) for start in STARTS.values()]


def successes(curve, seed):
    """A count for each tool and kind of start."""
    counts = np.zeros((len(TOOLS), len(STARTS)), int)
    for y, starts in samples(curve, seed):
        starts = [*starts, np.array(curve.truth, float)]
        rss = np.array([[solve(curve, y, start) for start in starts] for solve in TOOLS.values()])
        counts += rss[:, :-1] <= rss.min() + 0.01 * curve.noise**2
    return counts


def show(label, cells):
    print(f"{label:<24}" + "".join(f"{cell:>8}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CURVES))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    show(f"Of {SAMPLES * len(STARTS)} runs", TOOLS)
    total = np.zeros((len(TOOLS), len(STARTS)), int)
    for name in arguments.names:
        counts = successes(CURVES[name], arguments.seed)
        show(name, counts.sum(axis=1))
        total += counts
    runs = SAMPLES * len(arguments.names)
    print(f"\nOf {runs:,} runs from each kind of start")
    for name, counts in zip(STARTS, total.T, strict=True):
        show(name, counts)
    show(f"All {runs * len(STARTS):,}", total.sum(axis=1))


if __name__ == "__main__":
    main()
