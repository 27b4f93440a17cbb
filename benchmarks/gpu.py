"""The tests and benchmarks that matter on a GPU: `python -m benchmarks.gpu`.

With `--small`, it runs at a size that suits any device, to check the script itself.
"""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcal as jc
from benchmarks.harness import print_header, print_machine, print_row, seconds, show

TESTS = ["tests/test_kde.py", "tests/simulation", "tests/api", "tests/numerics"]


def spot(x, height, row, column, width, offset):
    return height * jnp.exp(-((x[0] - row) ** 2 + (x[1] - column) ** 2) / (2 * width**2)) + offset


def fits(count, dtype):
    x = np.mgrid[:5, :5].astype(float)
    ys = spot(x, 500, 2.1, 1.8, 1, 10) + 5 * jax.random.normal(jax.random.key(0), (count, 5, 5))
    return lambda: jc.fit_many(spot, x, ys, [450, 2, 2, 1.1, 8], dtype=dtype, progress=False).stderr


def gradient(m, dtype):
    y = np.random.default_rng(0).normal(1, 2, 1000)
    risk = jc.objective(
        lambda x, t: t[0] + x * (t[1] + t[2] * x * x),
        y,
        inputs=lambda key, size: jax.random.normal(key, (size,)),
        m=m,
    )
    compiled = jax.jit(jax.value_and_grad(risk))

    def run():
        with jax.enable_x64(dtype == "float64"):
            return jax.block_until_ready(compiled(jnp.array([1.0, 2.0, 0.0])))

    return run


def main():
    small = "--small" in sys.argv
    if not small:
        # In a process of its own, before this one takes the card's memory.
        environment = {**os.environ, "JAX_PLATFORMS": "cuda,cpu"}
        probe = subprocess.run(
            [sys.executable, "-c", "import jax; jax.devices('gpu')"],
            env=environment,
            capture_output=True,
        )
        if probe.returncode:
            raise SystemExit('JAX finds no GPU. Install it with: pip install "jax[cuda13]"')
        subprocess.run([sys.executable, "-m", "pytest", "-q", *TESTS], env=environment, check=True)
    print_machine()
    print_header("Work", "Precision", "First call", "Warm", "Each second")
    cases = (
        ("fits of a 5 × 5 Gaussian", fits, 10**7),
        ("draws, value and gradient", gradient, 10**9),
    )
    for title, make, size in cases:
        size //= 1000 if small else 1
        for dtype in ("float32", "float64"):
            run = make(size, dtype)
            first, *warm = (seconds(run)[0] for _ in range(4))
            print_row(
                f"{size:,} {title}", dtype, show(first), show(min(warm)), f"{size / min(warm):,.0f}"
            )


if __name__ == "__main__":
    main()
