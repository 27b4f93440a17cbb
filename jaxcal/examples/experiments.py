"""Three decays of different lengths, with one rate and an amplitude each.

The experiments are joined end to end, and one input says which each observation belongs to. Each
has its own noise level too. The data are simulated.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxcal as jc
from jaxcal.examples import Plots

RATE, AMPLITUDES, NOISES = 0.8, np.array([5.0, 3.0, 1.5]), np.array([0.1, 0.05, 0.02])
TIMES = [np.linspace(0, 4, 25), np.linspace(0, 2.5, 12), np.linspace(0, 6, 40)]

T = np.concatenate(TIMES)
RUN = np.repeat(np.arange(len(TIMES)), [len(t) for t in TIMES])
SIGNAL = np.random.default_rng(0).normal(AMPLITUDES[RUN] * np.exp(-RATE * T), NOISES[RUN])


def decay(x: dict[str, Array], rate: Array, amplitude: Array) -> Array:
    run = x["run"].astype(int)  # inputs arrive as floats
    return amplitude[run] * jnp.exp(-rate * x["t"])


def estimate() -> jc.Fit:
    start = {"rate": 1.0, "amplitude": np.ones(len(TIMES))}
    return jc.fit(decay, {"t": T, "run": RUN}, SIGNAL, start, noise_groups=RUN)


def main() -> Plots:
    fit = estimate()
    print(fit)
    return {"experiments": fit.plot}
