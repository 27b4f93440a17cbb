"""Coverage on weighted, censored and dependent data: `python -m benchmarks.field [WORD ...]`.

With words, only the rows whose names hold one of them are run.
"""

import sys
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxcal as jc
from benchmarks.coverage import percent
from benchmarks.harness import print_header, print_row
from jaxcal.contrasts import Exceedance, L2Density, Moments, Quantile

N = 1000
REPLICATIONS = 400
STRESS = np.resize([0.0, 0.5, 1.0], N)
SPREAD_STRESS = np.resize(np.linspace(0, 1, 200), N)


class Model(NamedTuple):
    simulator: Callable
    truth: list[float]
    inputs: object
    law: Callable | None = None  # SciPy's, for maximum likelihood


class Case(NamedTuple):
    model: Model
    generate: Callable
    options: dict | None = None  # of the study


def weibull(e, theta):
    return theta[0] * e ** (1 / theta[1])


def lognormal(z, theta):
    return jnp.exp(theta[0] + theta[1] * z)


def gumbel(e, theta):
    return theta[0] - theta[1] * jnp.log(e)


def life_under_stress(x, theta):
    return jnp.exp(theta[0] - theta[1] * x["stress"]) * x["e"] ** (1 / theta[2])


def wear(x, theta):
    """A share of the units has a flaw, which makes the output jump."""
    return theta[0] * x["e"] * jnp.where(x["u"] < theta[1], 0.1, 1)


def reverting(last, noise, theta):
    """One step of an Ornstein–Uhlenbeck process, from its mean, rate and stationary spread."""
    kept = jnp.exp(-theta[1])
    return theta[0] + kept * (last - theta[0]) + theta[2] * jnp.sqrt(1 - kept**2) * noise


def lagged_pair(x, theta):
    last = theta[0] + theta[2] * x["first"]
    return jnp.stack([last, reverting(last, x["noise"], theta)])


def next_value(x, theta):
    return reverting(x["last"], x["noise"], theta)


WEIBULL = Model(weibull, [2.0, 1.5], stats.expon(), lambda t: stats.weibull_min(t[1], scale=t[0]))
LOGNORMAL = Model(
    lognormal, [0.3, 0.8], stats.norm(), lambda t: stats.lognorm(t[1], 0, np.exp(t[0]))
)
GUMBEL = Model(gumbel, [5.0, 2.0], stats.expon(), lambda t: stats.gumbel_r(*t))
LIFE = Model(life_under_stress, [1.0, 1.2, 2.0], {"e": stats.expon()})
WEAR = Model(wear, [2.0, 0.3], {"e": stats.expon(), "u": stats.uniform()})
OU = [1.0, -np.log(0.8), 2.0]
PAIRS = Model(lagged_pair, OU, {"first": stats.norm(), "noise": stats.norm()})
STEPS = Model(next_value, OU, {"noise": stats.norm()})


def outputs_at(model, uniforms):
    """The outputs of a model with one input, at these ranks of it."""
    is_normal = model is LOGNORMAL
    x = jax.scipy.special.ndtri(uniforms) if is_normal else -jnp.log1p(-uniforms)
    return model.simulator(x, model.truth)


def autoregressive(key, size, rho):
    """Standard normal values with the lag-one correlation `rho`."""
    noise = jax.random.normal(key, (size + 1,))

    def step(last, new):
        value = rho * last + np.sqrt(1 - rho**2) * new
        return value, value

    return jax.lax.scan(step, noise[0], noise[1:])[1]


def tilted(model):
    """Units are drawn with a chance that grows with the rank of their input, sevenfold in all."""

    def generate(key):
        chance = jnp.sqrt(1 + 48 * jax.random.uniform(key, (N,), minval=1e-12))
        return {"y": outputs_at(model, (chance - 1) / 6), "weights": 1 / chance}

    return generate


def censored(model, low=None, high=None, step=None):
    """Each limit is a function of a uniform number."""

    def generate(key):
        own, lower, upper = jax.random.uniform(key, (3, N), minval=1e-12)
        y = outputs_at(model, own)
        limits = (-jnp.inf if low is None else low(lower), jnp.inf if high is None else high(upper))
        made = {"y": y if step is None else step * jnp.round(y / step)}
        for name, limit, mask, given in (
            ("left_censored", limits[0], y < limits[0], low),
            ("right_censored", limits[1], y > limits[1], high),
        ):
            if given is not None:
                made |= {name: mask, "y": jnp.where(mask, limit, made["y"])}
        return made

    return generate


def life_test(stress, end, **options):
    def generate(key):
        own, other = jax.random.exponential(key, (2, N))
        life, limit = life_under_stress({"stress": stress, "e": own}, LIFE.truth), end(other)
        return {"y": jnp.minimum(life, limit), "right_censored": life > limit}

    return Case(LIFE, generate, {"conditions": {"stress": stress}, **options})


def worn(key):
    own, flaw, end = jax.random.uniform(key, (3, N), minval=1e-12)
    life = wear({"e": -jnp.log(own), "u": flaw}, WEAR.truth)
    return {"y": jnp.minimum(life, 6 * end), "right_censored": life > 6 * end}


def in_clusters(model, count):
    def generate(key):
        labels = jnp.arange(N) % count
        shared, own = jax.random.normal(key, (2, N))
        scores = np.sqrt(0.4) * shared[labels] + np.sqrt(0.6) * own
        return {"y": outputs_at(model, jax.scipy.special.ndtr(scores)), "clusters": labels}

    return generate


def series(model):
    return lambda key: outputs_at(model, jax.scipy.special.ndtr(autoregressive(key, N, 0.8)))


def pairs(key):
    path = OU[0] + OU[2] * autoregressive(key, N + 1, 0.8)
    return jnp.column_stack([path[:-1], path[1:]])


def transitions(key):
    last, following = pairs(key).T
    return {"x": {"last": last}, "y": following}


def survey(key):
    """Weights, clusters and a detection limit together."""
    for_values, for_weights = jax.random.split(key)
    made = in_clusters(LOGNORMAL, 100)(for_values)
    weights = jnp.exp(0.5 * jax.random.normal(for_weights, (N,)))
    y = made["y"]
    return made | {"y": jnp.maximum(y, 0.8), "left_censored": y < 0.8, "weights": weights}


def two_moments(y):
    return jnp.array([y, y**2])


RANDOM_END = censored(WEIBULL, high=lambda u: 4 * u)
COSTLY = {"m": 1024, "replications": 200}  # each condition has a simulation of its own
SERIAL = {"errors": "serial"}
CASES = {
    "weights, Gumbel": Case(GUMBEL, tilted(GUMBEL)),
    "weights, Gumbel, Quantile": Case(GUMBEL, tilted(GUMBEL), {"contrast": Quantile([0.2, 0.8])}),
    "end of test (50%), Weibull": Case(WEIBULL, censored(WEIBULL, high=lambda u: 1.57)),
    "end of test (90%), Weibull": Case(WEIBULL, censored(WEIBULL, high=lambda u: 0.45)),
    "detection limit (35%), lognormal": Case(LOGNORMAL, censored(LOGNORMAL, low=lambda u: 1.0)),
    "random right (44%), Weibull": Case(WEIBULL, RANDOM_END),
    "random right, L2Density": Case(WEIBULL, RANDOM_END, {"contrast": L2Density()}),
    "random right, Quantile": Case(WEIBULL, RANDOM_END, {"contrast": Quantile([0.2, 0.7])}),
    "random right, Exceedance": Case(WEIBULL, RANDOM_END, {"contrast": Exceedance([0.7, 2.3])}),
    "random right, Moments": Case(WEIBULL, RANDOM_END, {"contrast": Moments(two_moments)}),
    "random right, rounded to 0.5": Case(
        WEIBULL, censored(WEIBULL, high=lambda u: 4 * u, step=0.5)
    ),
    "random right, a simulator that jumps": Case(WEAR, worn, {"m": 8192, "bounds": (0, None)}),
    "random left, Gumbel": Case(GUMBEL, censored(GUMBEL, low=lambda u: 2 + 5 * u)),
    "random on both sides, Gumbel": Case(
        GUMBEL, censored(GUMBEL, low=lambda u: 2 + 4 * u, high=lambda u: 6 + 6 * u)
    ),
    "3 stresses, each with its own end": life_test(STRESS, lambda e: 2 - 0.9 * STRESS, m=4096),
    "200 stresses, one end": life_test(SPREAD_STRESS, lambda e: 1.6, **COSTLY),
    "200 stresses, ends that follow them": life_test(
        SPREAD_STRESS, lambda e: 4 * e * np.exp(-1.5 * SPREAD_STRESS), **COSTLY
    ),
    "50 clusters, Weibull": Case(WEIBULL, in_clusters(WEIBULL, 50)),
    "100 clusters, weights and a detection limit": Case(LOGNORMAL, survey),
    "series, Gumbel": Case(GUMBEL, series(GUMBEL), SERIAL),
    "series, taken as independent": Case(GUMBEL, series(GUMBEL)),
    "Ornstein–Uhlenbeck, lagged pairs": Case(PAIRS, pairs, {"m": 4096, **SERIAL}),
    "Ornstein–Uhlenbeck, given the last value": Case(
        STEPS, transitions, {"conditions": {"last": np.zeros(N)}, "m": 512, **SERIAL}
    ),
}


def likelihood_spread(case, samples=100, step=1e-5):
    """That of weighted or censored maximum likelihood, from its scores at the truth."""
    model = case.model
    made = jax.vmap(case.generate)(jax.random.split(jax.random.key(0), samples))
    made = {name: np.array(part, float).ravel() for name, part in made.items()}
    y, weights = made["y"], made.get("weights", 1)
    masks = [made.get(f"{side}_censored", 0 * y) > 0 for side in ("left", "right")]

    def logs(change):
        law = model.law(model.truth + change)
        return np.select(masks, [law.logcdf(y), law.logsf(y)], law.logpdf(y))

    scores = np.array([logs(own) - logs(-own) for own in step * np.eye(2)]) / (2 * step)
    influence = np.linalg.solve(weights * scores @ scores.T, weights * scores)
    return np.linalg.norm(influence, axis=1) * np.sqrt(samples)


def run(name, case):
    model = case.model
    study = jc.study_calibration(
        model.simulator,
        model.truth,
        n=N,
        inputs=model.inputs,
        generate=case.generate,
        progress=False,
        **{"replications": REPLICATIONS, **(case.options or {})},
    )
    converged = study.status == jc.Status.CONVERGED
    spread = study.theta[converged].std(axis=0)
    is_plain = not any(word in name for word in ("cluster", "series", "rounded"))
    best = likelihood_spread(case) if model.law and is_plain else None
    errors = np.median(study.stderr[converged], axis=0)
    ratios = errors / spread, study.bias / spread, [] if best is None else spread / best
    shown = (", ".join(f"{value:.2f}" for value in ratio) for ratio in ratios)
    print_row(name, percent(study.coverage), str(study.failures), *shown)


if __name__ == "__main__":
    warnings.simplefilter("ignore", jc.JaxcalWarning)  # failures count as not covering
    print_header("Data", "Coverage", "Failures", "Error ÷ spread", "Bias ÷ spread", "Spread ÷ ML's")
    for name, case in CASES.items():
        if len(sys.argv) == 1 or any(word in name for word in sys.argv[1:]):
            run(name, case)
