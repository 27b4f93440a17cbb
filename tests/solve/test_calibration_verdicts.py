"""A calibration's minimum may lie at a kink, or where a parameter loses its effect."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxcal as jc


def test_a_simulator_that_is_too_wide_ends_at_its_narrowest_with_the_centre_determined():
    def simulator(x, centre, kinked, squared):
        return centre + (1 + jnp.abs(kinked)) * x[0] + squared**2 * x[1]

    y = stats.norm(1, 0.9).ppf((np.arange(500) + 0.5) / 500)
    with pytest.warns(jc.IdentifiabilityWarning, match="determine squared:"):
        cal = jc.calibrate(simulator, y, (0, 1, 1), inputs=[stats.norm()] * 2, m=20_000)
    assert cal.theta[:2] == pytest.approx([1, 0], abs=0.03)
    assert cal.stderr[0] == pytest.approx(1 / np.sqrt(500), rel=0.1)
