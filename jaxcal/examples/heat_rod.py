"""The heat flux into a rod and its convection coefficient, from 15 temperatures.

The rod is heated at one end and has reached a steady state. The data are from R. C. Smith's lecture
"Frequentist Techniques for Model Calibration".
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxcal as jc
from jaxcal.examples import Plots

WIDTH, DEPTH, LENGTH = 0.95, 0.95, 70.0  # cm
CONDUCTIVITY, AMBIENT = 2.37, 21.29
POSITIONS = np.arange(10.0, 67.0, 4.0)
TEMPERATURES = np.array(
    [96.14, 80.12, 67.66, 57.96, 50.90, 44.84, 39.75, 36.16,
     33.31, 31.15, 29.28, 27.88, 27.18, 26.40, 25.86]
)  # fmt: skip


def temperature(x: Array, flux: Array, h: Array) -> Array:
    gamma = jnp.sqrt(2 * (WIDTH + DEPTH) * h / (WIDTH * DEPTH * CONDUCTIVITY))
    conduction = CONDUCTIVITY * gamma
    rising = jnp.exp(gamma * LENGTH) * (h + conduction)
    falling = jnp.exp(-gamma * LENGTH) * (h - conduction)
    c1 = -flux / conduction * rising / (falling + rising)
    c2 = flux / conduction + c1
    return c1 * jnp.exp(-gamma * x) + c2 * jnp.exp(gamma * x) + AMBIENT


def estimate() -> jc.Fit:
    return jc.fit(temperature, POSITIONS, TEMPERATURES, start={"flux": -15.93, "h": 0.00183})


def main() -> Plots:
    fit = estimate()
    print(fit)
    return {"heat_rod": fit.plot}
