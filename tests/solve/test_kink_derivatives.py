"""`solver`'s derivatives at a minimum that lies on a kink."""

import jax
import numpy as np
from numpy.testing import assert_allclose

import jaxcal as jc
from tests.solve.test_verdicts import KNOTS, bent, hinge


def test_a_knot_on_an_observation_follows_its_input_and_ignores_y():
    solve = jc.solver(hinge, (0, 1, 5))
    with jax.enable_x64(True):
        by_x, by_y = jax.jit(jax.jacfwd(lambda *data: solve(*data)[0], (0, 1)))(KNOTS, bent(0))
    design = np.column_stack([np.ones(30), np.maximum(KNOTS - KNOTS[12], 0)])
    assert_allclose(by_y, np.vstack([np.linalg.pinv(design), np.zeros(30)]), atol=1e-3)
    assert_allclose(by_x[2], np.arange(30) == 12, atol=1e-3)
