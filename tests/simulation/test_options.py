import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import optimize, stats

import jaxcal as jc
from jaxcal.contrasts import Mean, Moments
from tests.simulation.base import Y, calibrate, location_scale

DRAWS = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)


@pytest.fixture(scope="module")
def small():
    return calibrate(inputs=DRAWS)


def test_sorted_ready_draws_serve(small):
    np.testing.assert_allclose(small.theta, [Y.mean(), Y.std()], atol=0.1 * small.stderr.min())
    assert small.m == 2000
    assert small.check.passed
    more = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    some = calibrate(inputs=more, m=2000)
    assert (np.abs(some.theta - small.theta) < 4 * some.stderr * some.simulation_share**0.5).all()


def test_sampler_bounds_and_fixed_work_together():
    def sampler(key, size):
        return {"z": jax.random.normal(key, (size,))}

    def simulator(x, mean, sd, gain):
        return gain * (mean + sd * x["z"])

    start = {"sd": 1.0, "gain": 1.0, "mean": 0.0}
    options = {"inputs": sampler, "m": 20_001, "fixed": ["gain"]}
    cal = calibrate(Y, start, simulator, bounds={"sd": (0, 1.5)}, **options)
    assert cal.names == ("sd", "gain", "mean")
    assert (cal.theta["sd"], cal.theta["gain"], cal.stderr["gain"]) == (1.5, 1, 0)
    assert cal.at_bound["sd"]
    assert cal.interval()[1]["sd"] == 1.5
    idle = calibrate(Y, start, simulator, bounds={"sd": (0, None)}, **options)
    assert idle.theta["sd"] == pytest.approx(2, abs=0.05)
    again = calibrate(Y, start, simulator, bounds={"sd": (0, None)}, seed=1, **options)
    assert 0 < abs(again.theta["sd"] - idle.theta["sd"]) < 0.05
    np.testing.assert_allclose(
        idle.simulate(3, at={"z": 1.0}), idle.theta["mean"] + idle.theta["sd"]
    )


def test_more_starts_escape_a_local_optimum():
    def simulator(x, theta):
        return theta * jnp.sin(theta) + x

    options = {"inputs": DRAWS, "contrast": Mean(), "bounds": (0, 8), "starts": 10}
    cal = calibrate(Y + 4, 2.0, simulator, **options)
    assert cal.theta == pytest.approx(optimize.brentq(lambda t: t * np.sin(t) - 5, 6, 8), abs=1e-3)


def test_a_calibration_that_runs_out_of_steps_raises():
    with pytest.raises(jc.ConvergenceError, match="max_steps") as caught:
        calibrate(stats.expon.ppf(stats.norm.cdf(Y / 2)), inputs=DRAWS, max_steps=1)
    assert caught.value.result.status == jc.Status.MAX_STEPS


def test_bootstrap_agrees_with_wald_on_a_large_normal_sample(small):
    for bootstrap, wald in zip(
        small.interval(method="bootstrap", replications=400), small.interval(), strict=True
    ):
        assert (np.abs(bootstrap - wald) < 0.6 * small.stderr).all()


def test_single_precision_is_close_to_double(small):
    single = calibrate(inputs=DRAWS, dtype="float32")
    np.testing.assert_allclose(single.theta, small.theta, atol=0.02 * small.stderr.min())
    np.testing.assert_allclose(single.stderr, small.stderr, rtol=0.01)


@pytest.mark.parametrize("vectorized", [True, False])
def test_black_box_gives_the_same_result_in_few_calls(small, vectorized):
    calls = []

    def external(x, theta):
        assert isinstance(theta, np.ndarray)
        calls.append(np.size(x))
        return location_scale(x, theta)

    cal = calibrate(simulator=jc.black_box(external, vectorized), inputs=DRAWS)
    np.testing.assert_allclose(cal.theta, small.theta, atol=0.02 * small.stderr.min())
    np.testing.assert_allclose(cal.stderr, small.stderr, rtol=0.01)
    assert sum(calls) <= 5 * 3 * len(DRAWS)
    assert (max(calls) > 1) == vectorized


def test_the_optimizers_own_steps_are_taken():
    def simulator(x, shift):
        return shift + x

    options = {"inputs": DRAWS, "contrast": Mean(), "optimizer": optax.adam(0.02)}
    with pytest.raises(jc.ConvergenceError) as caught:
        calibrate(Y, -9.0, simulator, max_steps=3, **options)
    # Adam's first steps each equal its rate. Gauss–Newton would end in one.
    assert caught.value.result.theta == pytest.approx(-9 + 3 * 0.02, abs=1e-4)
    cal = calibrate(Y, 0.0, simulator, **options)
    assert cal.theta == pytest.approx(Y.mean(), abs=0.1 * cal.stderr)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.lookahead(optax.adam(0.1), 5, 0.5),
        optax.contrib.sophia(0.1),
        optax.contrib.sam(optax.adam(0.1), optax.sgd(0.01)),
    ],
    ids=["lookahead", "sophia", "sam"],
)
def test_an_optimizer_that_needs_more_than_a_gradient_is_refused(optimizer):
    with pytest.raises(TypeError, match=r"optimizer cannot take a step.*optax\.lbfgs"):
        calibrate(inputs=DRAWS, contrast=Mean(), optimizer=optimizer)


def test_optimizer_calibrates_hundreds_of_parameters():
    d = 100
    random = np.random.default_rng(0)
    y = random.normal(np.linspace(-1, 1, d), np.linspace(0.5, 2, d), (1000, d))
    draws = random.normal(size=(1000, d))
    cal = jc.calibrate(
        lambda x, p: p["mean"] + p["sd"] * x,
        y,
        {"mean": np.zeros(d), "sd": np.ones(d)},
        inputs=draws,
        contrast=Moments(lambda y: jnp.concatenate([y, y**2])),
        optimizer=optax.lbfgs(),
    )
    sd = y.std(axis=0) / draws.std(axis=0)
    np.testing.assert_allclose(cal.theta["sd"], sd, atol=0.1 * cal.stderr["sd"].min())
    np.testing.assert_allclose(cal.stderr["mean"], sd * (2 / 1000) ** 0.5, rtol=0.15)


def test_a_samplers_draws_do_not_depend_on_the_size_of_a_block(monkeypatch):
    def sampler(key, size):
        return jax.random.normal(key, (size,))

    def risk():
        objective = jc.objective(location_scale, Y, inputs=sampler, m=20_001, contrast=Mean())
        return float(jax.jit(objective)([1.0, 1e3]))

    usual = risk()
    monkeypatch.setattr(Mean, "block_size", lambda *_: 1000)
    assert risk() == pytest.approx(usual, rel=1e-4)


def test_progress_shows_when_asked_and_never_when_refused(small, capsys):
    calibrate(inputs=DRAWS, progress=True)
    assert "calibrating" in capsys.readouterr().err
    calibrate(inputs=DRAWS, progress=False)
    assert not capsys.readouterr().err
