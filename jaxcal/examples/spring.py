"""The damping of a spring, and a study of whether its intervals are right.

The displacement solves z'' + C z' + K z = 0, from z(0) = 2 and z'(0) = -C. The stiffness K is known.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import jaxcal as jc
from jaxcal.examples import Plots

STIFFNESS, DAMPING, NOISE = 20.5, 1.5, 0.1
TIMES = np.linspace(0, 5, 501)


def displacement(t: ArrayLike, C: Array | float) -> Array:
    return 2 * jnp.exp(-C * t / 2) * jnp.cos(t * jnp.sqrt(STIFFNESS - C**2 / 4))


MEASURED = np.random.default_rng(0).normal(displacement(TIMES, DAMPING), NOISE)


def estimate() -> jc.Fit:
    return jc.fit(displacement, TIMES, MEASURED, start=1.0)


def study() -> jc.Study:
    return jc.study_fit(displacement, TIMES, DAMPING, noise=NOISE, replications=10_000)


def main() -> Plots:
    fit = estimate()
    print(fit, end="\n\n")
    repeated = study()
    print(repeated)
    return {"spring": fit.plot, "spring_study": repeated.plot}
