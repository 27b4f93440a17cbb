"""The tests and benchmarks that matter on a GPU: `python -m benchmarks.gpu [CASE ...]`.

The cases are the tests, and the functions in `CASES`; by default, all run. With `--small`, the
benchmarks run at a size that suits any device, to check the script itself.
"""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix as optx
from scipy import stats

import jaxcal as jc
from benchmarks import peaks
from benchmarks.harness import print_header, print_machine, print_row, seconds, show
from benchmarks.simulators import KNOWN
from jaxcal.examples import consistency

SHRINK = 1000 if "--small" in sys.argv else 1
PIXELS = np.mgrid[:5, :5].astype(float)
START = [450.0, 2.0, 2.0, 1.1, 8.0]
G_AND_K = KNOWN["g-and-k"]


def spot(x, height, row, column, width, offset):
    return height * jnp.exp(-((x[0] - row) ** 2 + (x[1] - column) ** 2) / (2 * width**2)) + offset


@functools.partial(jax.jit, static_argnums=0)
def spots(count):
    """Spots of different heights, places and widths, at a signal-to-noise ratio near 100."""
    for_truth, for_noise = jax.random.split(jax.random.key(0))
    low, high = jnp.array([[400, 1.7, 1.7, 0.9, 5], [600, 2.3, 2.3, 1.2, 15]])
    truth = jax.random.uniform(for_truth, (count, 5), jnp.float32, low, high)
    noise = 5 * jax.random.normal(for_noise, (count, 5, 5), jnp.float32)
    return jax.vmap(lambda theta: spot(jnp.array(PIXELS, jnp.float32), *theta))(truth) + noise


@functools.partial(jax.jit, static_argnums=1)
def by_optimistix(ys, tolerance):
    """Levenberg–Marquardt on the normal equations, which is its faster way on small problems."""
    solver = optx.LevenbergMarquardt(
        tolerance, tolerance, linear_solver=lineax.Normal(lineax.Cholesky())
    )

    def one(y):
        def residuals(theta, _=None):
            return (spot(jnp.array(PIXELS), *theta) - y).ravel()

        start = jnp.array(START)
        theta = optx.least_squares(residuals, solver, start, max_steps=32, throw=False).value
        jacobian, r = jax.jacfwd(residuals)(theta), residuals(theta)
        gram = jnp.matmul(jacobian.T, jacobian, precision="highest")
        return theta, jnp.sqrt(jnp.diag(jnp.linalg.inv(gram)) * jnp.sum(r * r) / 20)

    return jax.vmap(one)(ys)


def timed(run, repeats=3):
    """The first call's time, the median of the next, and the result."""
    first, result = seconds(run)
    return first, np.median([seconds(run)[0] for _ in range(repeats)]), result


def on_cpu(run, share):
    """The warm time of `run` on this machine's CPU, scaled up from its `share` of the work."""
    with jax.default_device(jax.devices("cpu")[0]):
        return timed(run, repeats=1)[1] / share


def report(title, first, warm, cpu=None, optimistix=None):
    others = [
        "" if taken is None else f"{show(taken)} ({float(f'{taken / warm:.2g}'):g}×)"
        for taken in (cpu, optimistix)
    ]
    print_row(title, "" if first is None else show(first), show(warm), *others)


def fits(dtype, from_numpy):
    count = 10**7 // SHRINK
    ys = np.asarray(spots(count), dtype) if from_numpy else spots(count)
    part = np.asarray(ys[: count // 10])
    peers_part = part if from_numpy else ys[: count // 10]

    def ours(ys=ys):
        return jc.fit_many(spot, PIXELS, ys, START, dtype=dtype, progress=False)

    def read(ys=ys):
        found = ours(ys)
        return found.theta, found.stderr

    def peer():
        # Tolerances at which it agrees with us; in float32 it cannot reach much tighter ones.
        with jax.enable_x64(dtype == "float64"):
            tolerance = 1e-8 if dtype == "float64" else 1e-4
            return jax.block_until_ready(by_optimistix(peers_part, tolerance))

    def read_peer():
        return [np.asarray(array, float) for array in peer()]

    first, warm, _ = timed(ours)
    _, with_reading, (theta, stderr) = timed(read)
    _, theirs, _ = timed(peer, repeats=1)
    _, theirs_with_reading, (estimate, error) = timed(read_peer, repeats=1)
    gaps = np.maximum(abs(estimate - theta[: len(part)]), abs(error - stderr[: len(part)])) / error
    if not np.quantile(gaps, 0.995) < 0.01:
        raise SystemExit(f"Optimistix differs by {np.quantile(gaps, 0.995):.2g} standard errors.")
    source = "NumPy" if from_numpy else "a device array"
    title = f"{count:,} fits of a 5 × 5 Gaussian, {dtype}, from {source}"
    report(title, first, warm, on_cpu(lambda: ours(part), 0.1), 10 * theirs)
    cpu = on_cpu(lambda: read(part), 0.1)
    report(
        "The same, with estimates and errors read",
        None,
        with_reading,
        cpu,
        10 * theirs_with_reading,
    )


def single_fits():
    fits("float32", from_numpy=False)


def double_fits():
    fits("float64", from_numpy=True)


def study():
    count = 10**4 // SHRINK

    def run(replications=count):
        return jc.study_calibration(
            G_AND_K.simulator,
            G_AND_K.truth,
            n=1000,
            m=10**5,
            inputs=stats.norm(),
            replications=replications,
            progress=False,
        )

    first, warm, found = timed(run, repeats=1)
    few = max(count // 20, 2)
    coverage = ", ".join(f"{share:.1%}" for share in found.coverage)
    title = f"`study_calibration`: {count:,} replications, n = 1,000, m = 100,000, four parameters"
    title += f" (coverage {coverage}; {found.failures} failed)"
    report(title, first, warm, on_cpu(lambda: run(few), few / count))


def calibration():
    m = 10**8 // SHRINK
    y = G_AND_K.quantiles(np.random.default_rng(0).random(1000))

    def run(m=m):
        start = [2.0, 2.0, 0.5, 0.1]
        return jc.calibrate(G_AND_K.simulator, y, start, inputs=stats.norm(), m=m, progress=False)

    first, warm, _ = timed(run)
    title = f"`calibrate`: m = {m:,}, SciPy inputs, four parameters"
    report(title, first, warm, on_cpu(lambda: run(m // 50), 1 / 50))


def gradient():
    m = 10**9 // SHRINK
    y = np.random.default_rng(0).normal(1, 2, 1000)

    def make(m):
        risk = jc.objective(
            lambda x, t: t[0] + x * (t[1] + t[2] * x * x), y, inputs=stats.norm(), m=m
        )
        compiled = jax.jit(jax.value_and_grad(risk))
        return lambda: jax.block_until_ready(compiled(np.array([1.0, 2.0, 0.0])))

    first, warm, _ = timed(make(m))
    title = f"`objective`: value and gradient, m = {m:,}, float32"
    report(title, first, warm, on_cpu(make(m // 100), 1 / 100))


def small_fit():
    x, ys = peaks.data(200)

    def run():
        return [peaks.by_jaxcal(x, y) for y in ys]

    first, _ = seconds(lambda: peaks.by_jaxcal(x, ys[0]))
    in_turn = [(seconds(run)[0], on_cpu(run, 1)) for _ in range(7)]
    report("One fit of 64 points", first, *np.median(in_turn, axis=0) / len(ys))


def example():
    """The `consistency` example, which must give the same estimates on both."""
    card = jax.devices()[0]
    with jax.default_device(card):
        first, warm, found = timed(consistency.estimate, repeats=1)
    with jax.default_device(jax.devices("cpu")[0]):
        _, cpu, wanted = timed(consistency.estimate, repeats=1)
    gap = max(np.max(abs(a.theta - b.theta) / b.stderr) for a, b in zip(found, wanted, strict=True))
    if not gap < 1e-3:
        raise SystemExit(f"The example's estimates differ by {gap:.2g} standard errors.")
    report(f"The `consistency` example (equal to {gap:.0e} standard errors)", first, warm, cpu)


CASES = [single_fits, double_fits, study, calibration, gradient, small_fit, example]


def main():
    chosen = [name for name in sys.argv[1:] if name != "--small"]
    if SHRINK == 1 and (not chosen or "tests" in chosen):
        # Several processes share the card, so none may take its memory at the start.
        settings = {"JAX_PLATFORMS": "cuda,cpu", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        tests = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--accelerator"]
        subprocess.run(tests, env=os.environ | settings, check=True)
    if SHRINK == 1 and jax.default_backend() != "gpu":
        raise SystemExit('JAX finds no GPU. Install it with: pip install "jax[cuda13]"')
    print_machine()
    print_header("Work", "First call", "Warm", "On the CPU", "Optimistix")
    for case in CASES:
        if not chosen or case.__name__ in chosen:
            case()


if __name__ == "__main__":
    main()
