"""Inputs as functions of normal scores, against SciPy's own tails."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxcal.runtime.programs import run
from jaxcal.simulation.draws.inputs import read_inputs
from jaxcal.simulation.rare.scores import NormalScores, normal_scores

SCORES = np.array([-6.5, -2.21, 0.1, 3.33, 6.0, 7.2])[:, None]


def test_every_kind_of_law_is_followed_far_into_its_tails():
    continuous = {
        "gumbel": stats.gumbel_r(10, 3),
        "gammas": stats.gamma(a=[0.7, 4.0, 0.7], scale=[1, 2, 3]),
        "normal": stats.norm(1e6, 2),
        "pareto": stats.pareto(2),
    }
    discrete = {
        "counts": stats.poisson([3, 40], loc=2),
        "listed": stats.rv_discrete(values=([1, 5, 9], [0.5, 0.5 - 1e-11, 1e-11])),
    }
    scores = normal_scores(read_inputs({**continuous, **discrete, "constant": 4.0}))
    x = run(NormalScores.__call__, "float64", scores, np.tile(SCORES, scores.dimensions))
    x = jax.tree.map(lambda leaf: leaf.reshape(len(SCORES), -1), x)
    for name, law in continuous.items():
        found = np.where(
            SCORES < 0, stats.norm.ppf(law.cdf(x[name])), stats.norm.isf(law.sf(x[name]))
        )
        assert_allclose(found - SCORES, 0, atol=2e-4, err_msg=name)
    for name, law in discrete.items():
        assert_allclose(x[name], law.ppf(stats.norm.cdf(SCORES)), err_msg=name)
    assert (x["constant"] == 4).all()


@pytest.mark.parametrize(
    "inputs", [np.arange(9.0), [stats.norm(), stats.vonmises(1)], lambda key, size: key]
)
def test_other_inputs_have_none(inputs):
    assert normal_scores(read_inputs(inputs)) is None
