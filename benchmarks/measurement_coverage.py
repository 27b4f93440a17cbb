"""Coverage of 95% intervals for counts, limits, noisy inputs, priors and dependent noise.

Run from the project's root: python -m benchmarks.measurement_coverage [STUDY ...]
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcal as jc
from jaxcal.families import Binomial, NegativeBinomial, Poisson

REPLICATIONS = 4000
TRUTH = np.array([20.0, 1.5])


def saturation(x, top, half):
    return top * x / (half + x)


def design(n):
    x = np.linspace(0.2, 8, n)
    return x, saturation(x, *TRUTH)


def of_study(x, model=saturation, truth=TRUTH, **options):
    study = jc.study_fit(model, x, truth, replications=REPLICATIONS, progress=False, **options)
    return study.coverage, study.failures


def ar1(key, rho, n):
    def advance(last, noise):
        return (rho * last + np.sqrt(1 - rho**2) * noise,) * 2

    noise = jax.random.normal(key, (n + 1,))
    return jax.lax.scan(advance, noise[0], noise[1:])[1]


def poisson():
    """Poisson: a line on a background of 1.5 counts, n = 40"""

    def line(x, height, centre, width, background):
        return height * jnp.exp(-((x - centre) ** 2) / (2 * width**2)) + background

    return of_study(np.linspace(-4, 4, 40), line, [15, 0.3, 0.8, 1.5], family=Poisson())


def binomial():
    """Binomial: a Weibull psychometric curve, 12 levels of 20 trials"""

    def curve(x, threshold, slope):
        return 1 - 0.5 * jnp.exp(-((x / threshold) ** slope)) - 0.01

    x = np.geomspace(0.3, 3, 12)
    return of_study(x, curve, [1.0, 2.0], family=Binomial(20))


def negative_binomial():
    """Negative binomial: dispersion 0.2, n = 80"""
    x, mean = design(80)

    def generate(key):
        for_rate, for_count = jax.random.split(key)
        return jax.random.poisson(for_count, mean * jax.random.gamma(for_rate, 5.0, (80,)) / 5)

    return of_study(x, generate=generate, family=NegativeBinomial())


class Gamma:
    def logpdf(self, y, fitted):
        return jax.scipy.stats.gamma.logpdf(y, 20.0, scale=fitted / 20)

    def sample(self, key, fitted):
        return fitted * jax.random.gamma(key, 20.0, fitted.shape) / 20


def own():
    """An own family: gamma noise, n = 40"""
    return of_study(design(40)[0], family=Gamma())


def censored():
    """Censored: 15% on the left and 35% on the right, n = 50"""
    x, mean = design(50)

    def generate(key):
        y = mean + jax.random.normal(key, (50,))
        return {"y": jnp.clip(y, 9, 15.5), "left_censored": y < 9, "right_censored": y > 15.5}

    return of_study(x, generate=generate)


def noise_in_x():
    """Noise in `x`: up to three times that in `y`, n = 40"""
    return of_study(design(40)[0], sigma=0.3, sigma_x=0.1)


def prior():
    """A prior on `half`, as strong as the data, with unknown noise, n = 15"""
    return of_study(design(15)[0], noise=1.0, priors={"half": (1.5, 0.2)})


def sandwich():
    """Sandwich errors: noise that grows fortyfold, n = 60"""
    x, _ = design(60)
    return of_study(x, noise=0.25 * x, errors="sandwich")


def clustered():
    """Clusters: 30 of 5 neighbours, with a correlation of 0.5"""
    x, mean = design(150)
    labels = np.arange(150) // 5

    def generate(key):
        for_own, for_cluster = jax.random.split(key)
        return (
            mean
            + jax.random.normal(for_own, (150,))
            + jax.random.normal(for_cluster, (30,))[labels]
        )

    return of_study(x, generate=generate, clusters=labels)


def serial():
    """Serial errors: a lag-one correlation of 0.8, n = 300"""
    x, mean = design(300)
    return of_study(x, generate=lambda key: mean + ar1(key, 0.8, 300), errors="serial")


def correlated():
    """AR(1) noise: ρ = 0.8, n = 100"""
    x, mean = design(100)
    return of_study(x, generate=lambda key: mean + ar1(key, 0.8, 100), correlation="ar1")


def shared():
    """Shared `half`: 10 data sets of 8 points; the first `top`, and `half`"""
    x, _ = design(8)
    random, tops, hits, failures = np.random.default_rng(0), np.linspace(20, 5, 10), [], 0
    for _ in range(REPLICATIONS):
        ys = saturation(x, tops[:, None], TRUTH[1]) + random.normal(size=(10, 8))
        fits = jc.fit_many(saturation, x, ys, [10.0, 1.0], shared=["half"], progress=False)
        low, high = (limits[0] for limits in fits.interval())
        hits.append((low < TRUTH) & (high > TRUTH))
        failures += not fits.converged.all()
    return np.mean(hits, axis=0), failures


def inverse():
    """`invert`: one reading each at `x` = 0.5, 2 and 5, n = 15"""
    (x, mean), unknown = design(15), np.array([0.5, 2, 5])
    random, hits, failures = np.random.default_rng(0), [], 0
    for _ in range(REPLICATIONS // 2):
        fit = jc.fit(saturation, x, mean + random.normal(0, 0.4, 15), TRUTH)
        found = fit.invert(saturation(unknown, *TRUTH) + random.normal(0, 0.4, 3), within=(0, 50))
        hits.append((found.low < unknown) & (unknown < found.high))
        failures += np.isnan(found.value).any()
    return np.mean(hits, axis=0), failures


STUDIES = [
    *(poisson, binomial, negative_binomial, own, censored, noise_in_x, prior),
    *(sandwich, clustered, serial, correlated, shared, inverse),
]

if __name__ == "__main__":
    for run in STUDIES:
        if len(sys.argv) == 1 or run.__name__ in sys.argv:
            coverage, failures = run()
            shares = ", ".join(f"{100 * share:.1f}" for share in coverage)
            print(f"| {run.__doc__} | {shares} | {failures} |", flush=True)
