"""Rare events and costly black boxes: python -m benchmarks.rare [PART ...]

`speed` and `workers` give times. The other parts give errors, coverage and counts of runs.
"""

import functools
import subprocess
import sys
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxcal as jc
from benchmarks.harness import print_header, print_row, seconds, show
from benchmarks.simulators import location_scale
from jaxcal.contrasts import Exceedance, Mean, Quantile

NORMAL = stats.norm()
SEEDS = 20
P = 1e-9


class Event(NamedTuple):
    """`output(xp, x) ≥ threshold`, for NumPy or JAX, with the inputs on the last axis."""

    output: Any
    law: Any
    threshold: float
    probability: float = P


def normals(count):
    return stats.norm(np.zeros(count))


EVENTS = {
    "one Gumbel input": Event(lambda xp, x: x[..., 0], stats.gumbel_r([0]), stats.gumbel_r.isf(P)),
    "a sum of 100 normals": Event(lambda xp, x: x.sum(-1), normals(100), 10 * NORMAL.isf(P)),
    "a sum of 20 exponentials": Event(
        lambda xp, x: x.sum(-1), stats.expon(np.zeros(20)), stats.gamma(20).isf(P)
    ),
    "two ways to fail": Event(
        lambda xp, x: xp.maximum(x[..., 0], -x[..., 1]), normals(2), NORMAL.isf(P / 2)
    ),
    "two ways, one behind a jump, among 20 inputs": Event(
        lambda xp, x: x[..., 0] + 50 * (x[..., 1] > NORMAL.isf(P / 2)),
        normals(20),
        NORMAL.isf(P / 2),
    ),
    "30 ways to fail": Event(lambda xp, x: x.max(-1), normals(30), NORMAL.isf(P / 30)),
    "a sum of 30 squares": Event(lambda xp, x: (x**2).sum(-1), normals(30), stats.chi2(30).isf(P)),
    "a small ball at the centre": Event(
        lambda xp, x: -(x**2).sum(-1), normals(3), -stats.chi2(3).ppf(P)
    ),
    "a sum of 3 Poisson counts": Event(
        lambda xp, x: x.sum(-1), stats.poisson([2, 3, 5]), 34.5, stats.poisson(10).sf(34)
    ),
}


def shifted(event, xp=jnp):
    return lambda x, shift: shift + event.output(xp, x)


def calibrated(event, simulator, seed=0):
    """A calibration that serves only to predict at a shift of 0."""
    x = event.law.rvs((200, len(event.law.mean())), random_state=0)
    options = {"inputs": event.law, "m": 1024, "contrast": Mean(), "progress": False}
    return jc.calibrate(simulator, event.output(np, x), 0.0, seed=seed, **options)


def counting(simulator):
    """The simulator as a black box, and a list of the sizes of its calls."""
    sizes = []

    def counted(x, theta):
        sizes.append(len(x))
        return simulator(x, theta)

    return jc.black_box(counted, vectorized=True), sizes


def over_seeds(event):
    """The predictions, and their reported relative errors."""
    quantity = Exceedance(event.threshold)
    each = [
        calibrated(event, shifted(event), seed).predict(quantity, theta=0) for seed in range(SEEDS)
    ]
    return np.array([[found.value, found.stderr / found.value] for found in each]).T


def runs_of(event):
    box, sizes = counting(shifted(event, np))
    cal = calibrated(event, box)
    sizes.clear()
    cal.predict(Exceedance(event.threshold), m=10**6, theta=0)
    return sum(sizes)


def errors():
    print_header("Event", "Mean over truth", "RMS error", "Reported error", "Runs")
    for name, event in EVENTS.items():
        values, reported = over_seeds(event)
        ratios = values / event.probability
        rms = np.sqrt(np.mean((ratios - 1) ** 2))
        runs = f"{round(runs_of(event), -3):,}"
        print_row(name, f"{ratios.mean():.3f}", f"{rms:.1%}", f"{reported.mean():.1%}", runs)


def budgets():
    """A black box's search with fewer runs, for two ways to fail."""
    event = EVENTS["two ways to fail"]
    box, _ = counting(shifted(event, np))
    each = [calibrated(event, box, seed) for seed in range(SEEDS)]
    print_header("m", "RMS error", "Reported error")
    for m in (5000, 20_000, 100_000):
        found = [cal.predict(Exceedance(event.threshold), m=m, theta=0) for cal in each]
        rms = np.sqrt(np.mean([(own.value / event.probability - 1) ** 2 for own in found]))
        reported = np.mean([own.stderr / own.value for own in found])
        print_row(f"{m:,}", f"{rms:.1%}", f"{reported:.1%}")


def four_branches(xp, x):
    along, across = (x[..., 0] + x[..., 1]) / 2**0.5, x[..., 0] - x[..., 1]
    return xp.maximum(xp.abs(along) - 0.1 * across**2, xp.abs(across) / 2**0.5 - 0.1)


def load_over_strength(xp, x):
    load = x[..., 0] + 0.3 * x[..., 1] ** 2
    return load / (1 + 0.2 * xp.sqrt(x[..., 2] * x[..., 3]))


def openturns():
    """Events with no closed form, against the mean of OpenTURNS's subset simulations."""
    import openturns as ot

    shapes = [2.0, 3.0, 4.0, 5.0]
    cases = {
        "four branches": (Event(four_branches, normals(2), 6.0), ot.Normal(2)),
        "a load over a strength, 4 gamma inputs": (
            Event(load_over_strength, stats.gamma(shapes), 125.0),
            ot.JointDistribution([ot.Gamma(shape, 1.0) for shape in shapes]),
        ),
    }

    def subset_simulation(event, law):
        function = ot.PythonFunction(
            law.getDimension(), 1, func_sample=lambda x: event.output(np, np.asarray(x))[:, None]
        )
        output = ot.CompositeRandomVector(function, ot.RandomVector(law))
        algorithm = ot.SubsetSampling(ot.ThresholdEvent(output, ot.Greater(), event.threshold))
        algorithm.setBlockSize(10_000)
        algorithm.setMaximumOuterSampling(10)
        algorithm.run()
        return algorithm.getResult().getProbabilityEstimate(), function.getEvaluationCallsNumber()

    def figures(values, runs):
        spread = values.std(ddof=1) / values.mean()
        mean = f"{values.mean():.3g} ± {spread / len(values) ** 0.5:.1%}"
        return mean, f"{spread:.1%}", f"{round(int(runs), -3):,}"

    ot.RandomGenerator.SetSeed(0)
    print_header("Event", "jaxcal", "Spread", "Runs", "OpenTURNS", "Spread", "Runs")
    for name, (event, law) in cases.items():
        theirs, calls = np.array([subset_simulation(event, law) for _ in range(SEEDS // 2)]).T
        ours = figures(over_seeds(event)[0], runs_of(event))
        print_row(name, *ours, *figures(theirs, calls.mean()))


def counts(x, theta):
    return jnp.floor(theta[0] + theta[1] * x)


def coverage():
    levels = NORMAL.isf([1e-4, P])
    cases = {
        "normal": (location_scale, [1.0, 2.0], Exceedance(1 + 2 * levels), NORMAL.sf(levels)),
        "normal, quantile": (location_scale, [1.0, 2.0], Quantile([1e-4, P]), 1 - 2 * levels),
        "counts": (counts, [10.0, 3.0], Exceedance([21, 28]), NORMAL.sf([11 / 3, 6])),
    }
    print_header("Simulator", "n", "Coverage near 10⁻⁴", "Coverage near 10⁻⁹")
    for name, (simulator, truth, quantity, value) in cases.items():
        for n in (100, 1000) if name == "normal" else (1000,):
            options = {"inputs": NORMAL, "replications": 500, "progress": False}
            predict = {"tail": (quantity, value)}
            study = jc.study_calibration(simulator, truth, n=n, predict=predict, **options)
            shares = study.predictions["tail"].coverage
            print_row(name, f"{n:,}", *(f"{100 * share:.1f}" for share in shares))


def nearly_linear(x, theta):
    return location_scale(x, theta) + 0.05 * np.sin(location_scale(x, theta))


def runs():
    """The runs of a black box in a calibration of two parameters, on 200 observations."""
    box, sizes = counting(nearly_linear)
    print_header("m", "Median runs over m", "Most")
    for m in (256, 1024, 4096):
        costs = []
        for seed in range(SEEDS):
            y = nearly_linear(np.random.default_rng(seed).normal(size=200), [1, 2])
            sizes.clear()
            jc.calibrate(box, y, [0, 1], inputs=NORMAL, m=m, seed=seed, progress=False)
            costs.append(sum(sizes) / m)
        print_row(f"{m:,}", f"{np.median(costs):.1f}", f"{max(costs):.1f}")


def speed():
    print_header("Event", "First call", "Repeat call")
    for name in ("two ways to fail", "a sum of 100 normals", "30 ways to fail"):
        event = EVENTS[name]
        cal = calibrated(event, shifted(event))
        predict = functools.partial(cal.predict, Exceedance(event.threshold))
        first, *repeats = (seconds(predict)[0] for _ in range(6))
        print_row(name, show(first), show(np.median(repeats)))


def workers():
    """An external program that takes 10 ms: a simulator, and a model with eight parameters."""

    def external(function):
        def waiting(x, theta):
            subprocess.run(["sleep", "0.01"], check=True)
            return function(x, theta)

        return waiting

    t = np.linspace(0, 1, 50)
    y = 1 + 2 * NORMAL.ppf((np.arange(50) + 0.5) / 50)
    jobs = {
        "calibrate, m = 64": (
            external(location_scale),
            lambda box: jc.calibrate(box, y, [0, 1], inputs=NORMAL, m=64, progress=False),
        ),
        "fit, 8 parameters": (
            external(lambda t, theta: np.exp(np.cos(np.outer(t, 3 * np.arange(8))) @ theta)),
            lambda box: jc.fit(box, t, np.exp(t), np.full(8, 0.1)),
        ),
    }
    print_header("Job", "1 worker", "2", "8")
    for name, (function, job) in jobs.items():
        boxes = [jc.black_box(function, workers=count) for count in (1, 2, 8)]
        calls = [functools.partial(job, box) for box in boxes]
        print_row(name, *(show(min(seconds(call)[0] for _ in range(2))) for call in calls))


PARTS = {
    part.__name__: part for part in (errors, budgets, openturns, coverage, runs, speed, workers)
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        print(f"\n## {name}\n")
        PARTS[name]()
