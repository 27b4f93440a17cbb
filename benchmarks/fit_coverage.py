"""Coverage of 95% Wald intervals in fits with kinks, uneven groups or outliers.

Run from the project's root: python -m benchmarks.fit_coverage
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcal as jc
from benchmarks.curves import CURVES

REPLICATIONS = 4000


def of_curve(name, **options):
    curve = CURVES[name]
    model = functools.partial(curve.model, jnp)
    if "generate" not in options:
        options["noise"] = curve.noise
    return jc.study_fit(model, curve.x, curve.truth, replications=REPLICATIONS, **options)


def with_a_small_group():
    """A saturation curve on 30 points, and an offset that only 3 noisier points have."""
    t, small = np.linspace(0.5, 10, 33), np.arange(33) % 11 == 5
    return jc.study_fit(
        lambda t, a, k, offset: a * (1 - jnp.exp(-k * t)) + offset * small,
        t,
        (10, 0.5, 1),
        noise=np.where(small, 1, 0.2),
        noise_groups=small,
        replications=REPLICATIONS,
    )


def with_outliers(share):
    """Huber's loss with known noise, where this share of the points is ten times as noisy."""
    curve = CURVES["Gompertz"]
    mean = curve.model(np, curve.x, *curve.truth)

    def generate(key):
        for_noise, for_outliers = jax.random.split(key)
        spread = jnp.where(jax.random.bernoulli(for_outliers, share, mean.shape), 10, 1)
        return mean + curve.noise * spread * jax.random.normal(for_noise, mean.shape)

    return of_curve("Gompertz", generate=generate, sigma=curve.noise, loss="huber")


STUDIES = {
    "hinge": lambda: of_curve("hinge"),
    "plateau": lambda: of_curve("plateau"),
    "lag then rise": lambda: of_curve("lag then rise"),
    "groups of 30 and 3": with_a_small_group,
    "Huber, no outliers": lambda: with_outliers(0.0),
    "Huber, 10% outliers": lambda: with_outliers(0.1),
}

if __name__ == "__main__":
    for name, run in STUDIES.items():
        study = run()
        coverage = ", ".join(f"{100 * share:.1f}" for share in study.coverage)
        print(f"| {name} | {coverage} | {study.failures} |", flush=True)
