"""Is a river's dyke high enough? A flood model, from each year's highest level.

The data are simulated, and the river is invented. Its depth follows the Manning–Strickler formula
for a wide channel. The flows behind the levels were not recorded; only their law is known.
"""

import numpy as np
from jax import Array
from scipy import stats

import jaxcal as jc
from jaxcal.examples import Plots

WIDTH = 300.0  # m
SLOPE = 0.001
INPUTS = {
    "flow": stats.lognorm(0.45, scale=1200),  # the year's greatest, in m³/s
    "smoothness": stats.lognorm(0.1),  # of the bed in that year, relative to its usual state
}
TRUTH = {"bed": 50.0, "strickler": 30.0}
YEARS = 120
CRESTS = 56.0 + 0.5 * np.arange(7)  # today's, and those that could be built, in m
STANDARD = 1e-4  # the greatest yearly probability of overtopping that is allowed


def level(x: dict[str, Array], bed: Array, strickler: Array) -> Array:
    capacity = strickler * x["smoothness"] * WIDTH * SLOPE**0.5
    return bed + (x["flow"] / capacity) ** 0.6


def recorded_levels() -> np.ndarray:
    random = np.random.default_rng(0)
    x = {name: law.rvs(YEARS, random_state=random) for name, law in INPUTS.items()}
    return np.asarray(level(x, **TRUTH))  # type: ignore[arg-type]


def estimate() -> jc.Calibration:
    start = {"bed": 49.0, "strickler": 20.0}
    return jc.calibrate(
        level, recorded_levels(), start, inputs=INPUTS, bounds={"strickler": (1, None)}
    )


def main() -> Plots:
    calibration = estimate()
    print(calibration)
    overtopped = calibration.predict(jc.contrasts.Exceedance(CRESTS))
    print("\ncrest   yearly probability of overtopping, with its 95% interval")
    for row in zip(CRESTS, overtopped.value, overtopped.low, overtopped.high, strict=True):
        print("{:.1f} m  {:.1e}  ({:.1e} to {:.1e})".format(*row))
    # The standard must hold at the interval's upper end, and not only at the estimate.
    crest = CRESTS[overtopped.high <= STANDARD].min()
    print(
        f"\nDecision: to meet {STANDARD:.0e} a year, raise the crest by {crest - CRESTS[0]:.1f} m."
    )
    print("The levels are simulated, not measured.")
    return {"flood": calibration.plot}
