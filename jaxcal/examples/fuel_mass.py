"""An aircraft's fuel consumption, from 32 flights whose conditions were not recorded.

The masses are from N. Rachdi's talk "Unsupervised parameter estimation in computer experiments"
(2014). Its simulator is not available, so this Breguet range model is illustrative, not published.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import stats

import jaxcal as jc
from jaxcal.examples import Plots

MASSES = np.array(
    [7918, 7671, 7719, 7839, 7912, 7963, 7693, 7815, 7872, 7679, 8013, 7935, 7794, 8045, 7671, 7985,
     7755, 7658, 7684, 7658, 7690, 7700, 7876, 7769, 8058, 7710, 7746, 7698, 7666, 7749, 7764, 7667],
    float,
)  # fmt: skip
INPUTS = {
    "speed": stats.uniform(226, 8),
    "lift_to_drag": stats.beta(7, 2, loc=18.7, scale=0.35),
    "noise": stats.norm(),
}
BANDWIDTH = round(1.06 * MASSES.std(ddof=1) * len(MASSES) ** -0.2, 2)  # Silverman's rule


def fuel_mass(x: dict[str, Array], mu: Array, sigma: Array) -> Array:
    consumption = mu + sigma * x["noise"]
    return 62500 * jnp.expm1(consumption * 9.8 * 3 / (x["speed"] * x["lift_to_drag"]))


def estimate(bandwidth: float | None = BANDWIDTH) -> jc.Calibration:
    return jc.calibrate(
        fuel_mass,
        MASSES,
        start={"mu": 17.0, "sigma": 0.5},
        inputs=INPUTS,
        contrast=jc.contrasts.LogDensity(bandwidth),
        bounds={"sigma": (0, None)},  # its sign is not determined
    )


def main() -> Plots:
    calibration = estimate()
    print(calibration)
    print("\nThe fuel model is illustrative, not published.")
    return {"fuel_mass": calibration.plot}
