"""Time a kernel log density and its gradient against a dense sum and against KDEpy.

Run with `python -m benchmarks.kde`. The objective is the mean log density of `n` observations
under `m` draws of `θ₀ + θ₁ x + θ₂ x³`, in float64.
"""

import math
import time
from collections.abc import Callable

import jax
import numpy as np
from KDEpy import FFTKDE

from jaxcal import kde
from jaxcal.numerics.kernel_sum import dense_log_kernel_sum

BANDWIDTH = 0.1
THETA = (0.1, 1.0, 0.05)

Contender = Callable[[], tuple[float, np.ndarray]]


def contenders(m: int = 10**6, n: int = 10**3) -> dict[str, Contender]:
    """Return a callable for each method, by name, giving the value and the gradient.

    They take no arguments, wait for their results, and compile on the first call.
    """
    rng = np.random.default_rng(0)
    x, points, theta = rng.normal(size=m), rng.normal(size=n), np.array(THETA)

    def simulate(theta, x):
        return theta[0] + x * (theta[1] + theta[2] * x * x)

    def dense_logpdf(points, samples, bandwidth):
        weights, bandwidth = jax.numpy.ones(m), jax.numpy.full(1, bandwidth)
        sums = dense_log_kernel_sum(points[:, None], samples[:, None], weights, bandwidth)
        return sums - math.log(m)

    def compiled(logpdf) -> Contender:
        @jax.jit
        @jax.value_and_grad
        def objective(theta, x, points):
            return logpdf(points, simulate(theta, x), BANDWIDTH).mean()

        with jax.enable_x64():
            arguments = jax.device_put((theta, x, points))

        def run():
            with jax.enable_x64():
                value, gradient = objective(*arguments)
                return float(value), np.asarray(gradient)

        return run

    def fft_objective(theta):
        grid, density = FFTKDE(bw=BANDWIDTH).fit(simulate(theta, x)).evaluate(2**12)
        return np.log(np.interp(points, grid, density)).mean()

    def differences(central, step=1e-6):
        value, changes = fft_objective(theta), step * np.eye(3)
        up = np.array([fft_objective(theta + change) for change in changes])
        if not central:
            return value, (up - value) / step
        down = np.array([fft_objective(theta - change) for change in changes])
        return value, (up - down) / (2 * step)

    return {
        "jaxcal": compiled(kde.logpdf),
        "dense": compiled(dense_logpdf),
        "KDEpy, central differences": lambda: differences(central=True),
        "KDEpy, forward differences": lambda: differences(central=False),
    }


def seconds(run: Contender) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    runs = contenders()
    results = {name: run() for name, run in runs.items()}
    exact_value, exact_gradient = results.pop("dense")
    for name, (value, gradient) in results.items():
        error = abs(value - exact_value)
        gradient_error = np.abs(gradient - exact_gradient).max() / np.abs(exact_gradient).max()
        print(f"{name}: value off by {error:.1e}, gradient by {gradient_error:.1e} of its largest")
        tolerance = 1e-5 if name == "jaxcal" else 1e-2
        if not (error < tolerance and gradient_error < tolerance):
            raise SystemExit(f"{name} disagrees with the dense sum.")

    dense = seconds(runs.pop("dense"))
    # In turns, so that a busy moment slows every method alike.
    times = np.min([[seconds(run) for run in runs.values()] for _ in range(30)], axis=0)
    best = dict(zip(runs, times, strict=True), dense=dense)
    for name, taken in best.items():
        print(f"{name}: {1e3 * taken:.1f} ms, {taken / best['jaxcal']:.1f} times jaxcal's")


if __name__ == "__main__":
    main()
