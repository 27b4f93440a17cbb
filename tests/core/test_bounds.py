"""Bounds, fixed parameters and several starts."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import Bounds

import jaxcal as jc
from jaxcal.solve.starts import extra_starts
from tests.base_fit import START, X, Y, assert_base, assert_same, decay, wiggle

HELD = [2.5224204422, 1.2127308263, 0.45]


@pytest.mark.parametrize(
    "bounds", [{"c": (0, None)}, (0, None), [0, 10], Bounds(0, np.inf), Bounds([0, 0, 0], [9] * 3)]
)
def test_a_start_on_a_bound_leaves_it(bounds):
    fit = jc.fit(decay, X, Y, START, bounds=bounds)
    assert_base(fit)
    assert not fit.at_bound.any()


def test_an_idle_bound_does_not_disturb_a_tiny_parameter():
    units = np.array([1e-11, 1, 1e-11])
    assert_base(jc.fit(decay, X, Y * 1e-11, START * units, bounds={"a": (0, 1)}), units)


def test_an_active_bound_is_met_exactly_and_marked():
    fit = jc.fit(decay, X, Y, START, bounds={"c": (None, 0.45)})
    assert_allclose(fit.theta, HELD, rtol=1e-9)
    assert fit.theta[2] == 0.45
    assert fit.at_bound.tolist() == [False, False, True]


@pytest.mark.parametrize("method", ["wald", "profile", "bootstrap"])
def test_no_interval_passes_a_bound(method):
    fit = jc.fit(decay, X, Y, START, bounds={"c": (None, 0.45)})
    low, high = fit.interval(method=method, replications=200)
    assert high[2] == 0.45
    assert (low <= fit.theta).all() and (fit.theta <= high).all()
    assert (low < high).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"k": (2, 3)}}, "start of k"),
        ({"bounds": {"k": (3, 0)}}, "bounds of k"),
        ({"bounds": {"k": (np.nan, 3)}}, "bounds of k"),
        ({"bounds": {"q": (0, 1)}}, "'q', but the parameters are a, k, c"),
        ({"bounds": [(0, 1), (0, 5)]}, "Nested lists"),
        ({"bounds": {"k": 3}}, r"\(low, high\)"),
        ({"bounds": Bounds([0, 0], [5, 5])}, "2 limits for 3"),
        ({"fixed": ["q"]}, "fixed names 'q'"),
        ({"fixed": ["a", "k", "c"]}, "Every parameter is fixed"),
        ({"starts": 0}, "starts"),
        ({"starts": 10**9}, "starts"),
    ],
)
def test_bad_constraints_are_explained_by_every_entry_point(options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(decay, X, Y, START, **options)
    with pytest.raises(ValueError, match=message):
        jc.fit_many(decay, X, [Y], START, **options)
    with pytest.raises(ValueError, match=message):
        jc.solver(decay, START, **options)


@pytest.mark.parametrize("options", [{"fixed": "c"}, {"bounds": {"c": (0.45, 0.45)}}])
def test_a_fixed_parameter_stays_and_costs_no_degree_of_freedom(options):
    fit = jc.fit(decay, X, Y, (1, 1, 0.45), **options)
    rows = fit.sensitivities[:, :2]
    assert_allclose(fit.theta, HELD, rtol=1e-9)
    assert_allclose(fit.cov, np.pad(np.linalg.inv(rows.T @ rows) * fit.rss / 23, (0, 1)), 1e-9)
    assert [limit[2] for limit in fit.interval()] == [0.45, 0.45]
    assert (fit.stderr[2], fit.dof) == (0, 23)


def test_a_parents_name_covers_its_elements_unless_they_have_their_own_entry():
    fit = jc.fit(
        lambda x, p: p["w"] * x + p["held"]["b"],
        np.ones((2, 3)),
        [[5.0, 5, 5], [7, 7, 7]],
        {"w": np.zeros(3), "held": {"b": 1.0}},
        bounds={"w[1]": (0, 9), "w": (0, 2)},
        fixed=["held"],
    )
    assert_allclose(fit.theta["w"], [2, 5, 2])
    assert fit.theta["held"] == {"b": 1}


def test_several_starts_escape_a_local_minimum():
    def wave(x, w):
        return jnp.sin(w * x)

    y, bounds = np.sin(7 * X) + 0.05 * wiggle(25), (0.5, 10)
    assert abs(jc.fit(wave, X, y, 1.0, bounds=bounds).theta - 7) > 1
    best = jc.fit(wave, X, y, 7.0, bounds=bounds)
    for seed in range(5):
        assert_same(jc.fit(wave, X, y, 1.0, bounds=bounds, starts=20, seed=seed), best)


def test_several_starts_recover_from_a_start_where_the_model_overflows():
    assert_base(jc.fit(decay, X, Y, (1, -500, 0), starts=40))


def test_extra_starts_fill_every_stratum_and_follow_the_seed():
    cube, padding = np.split(extra_starts(11, 3, seed=4), [10])
    assert np.isnan(padding).all()
    assert (np.sort(np.floor(10 * cube), axis=0) == np.arange(10)[:, None]).all()
    assert (cube == extra_starts(11, 3, seed=4)[:10]).all()
    assert (cube != extra_starts(11, 3, seed=5)[:10]).all()
