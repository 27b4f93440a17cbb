"""Simulators that jump. A fixed parameter picks one of several, so that they share programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Mean, Moments, Quantile
from jaxcal.simulation.build import CalibrateOptions, build_calibration
from jaxcal.simulation.jumps.probing import Near, jumps
from jaxcal.simulation.sampling.design import Sampling
from tests.compiler import optimiser
from tests.simulation.base import calibrate
from tests.simulation.test_coverage import assert_covers

INPUTS = {"u": stats.uniform(), "z": stats.norm()}
THRESHOLD, CUT_OUT, WRAPPED, MIXTURE, ROUNDED = range(5)
N = 1000
GRID = (np.arange(N) + 0.5) / N


def jumping(x, a, b, kind):
    value = a + b * x["z"]
    branches = [
        lambda: value - 1.5 * (value > 1),
        lambda: jnp.where(value < 2, value, -3.0),
        lambda: (value + jnp.pi) % (2 * jnp.pi) - jnp.pi,
        lambda: jnp.where(x["u"] < a, b + x["z"], x["z"]),
        lambda: jnp.round(value),
    ]
    return lax.switch(kind.astype(int), branches)


def theta(values, kind):
    return {"a": values[0], "b": values[1], "kind": kind}


def calibrate_jumping(y, start, kind, share=(None, None)):
    options = {"inputs": INPUTS, "m": 20_000, "fixed": ["kind"], "resolution": 0}
    return jc.calibrate(
        jumping, y, theta(start, kind), bounds={"a": share, "b": (0, 99)}, **options
    )


@pytest.mark.parametrize(
    ("kind", "truth", "start"),
    [
        (THRESHOLD, (1, 1), (0, 2)),
        (CUT_OUT, (1.5, 1), (0, 0.5)),
        (WRAPPED, (2.9, 0.6), (1, 1)),
        (MIXTURE, (0.3, 4), (0.5, 1)),
        (ROUNDED, (0.3, 1), (5, 2)),
    ],
    ids=["threshold", "cut-out", "wrapped", "mixture", "rounded"],
)
@optimiser(on=True)
def test_intervals_cover_from_a_distant_start(kind, truth, start):
    study = jc.study_calibration(
        jumping,
        theta(truth, kind),
        start=theta(start, kind),
        fixed=["kind"],
        n=N,
        m=5000,
        inputs=INPUTS,
        replications=150,
    )
    assert study.failures == 0
    for name in "ab":
        assert_covers(study.coverage[name], 150)
        # Within 15%, allowing two of the spread's own standard errors.
        slack = 0.15 + 2 * (2 * 150) ** -0.5
        assert np.median(study.stderr[name]) == pytest.approx(study.rmse[name], rel=slack)


@pytest.mark.parametrize("share", [0.02, 0.3, 0.98])
def test_discrete_choice_has_the_errors_of_known_classes_where_they_do_not_overlap(share):
    count = round(share * N)
    classes = [stats.norm.ppf((np.arange(size) + 0.5) / size) for size in (count, N - count)]
    cal = calibrate_jumping(np.append(8 + classes[0], classes[1]), (0.5, 1), MIXTURE, (0, 1))
    errors = {"a": (share * (1 - share) / N) ** 0.5, "b": count**-0.5}
    for name, value in {"a": share, "b": 8}.items():
        assert cal.theta[name] == pytest.approx(value, abs=0.7 * errors[name])
        assert cal.stderr[name] == pytest.approx(errors[name], rel=0.25)


def test_a_share_on_its_bound_is_determined():
    cal = calibrate_jumping(4 + stats.norm.ppf(GRID), (0.5, 1), MIXTURE, (0, 1))
    assert cal.theta["a"] == pytest.approx(1, abs=1 / N)
    assert cal.stderr["a"] < 10 / N


def test_predictions_of_whole_numbers_survive_saving(tmp_path):
    cal = calibrate_jumping(np.round(0.3 + stats.norm.ppf(GRID)), (0, 2), ROUNDED)
    # The true shares up to -1, 0 and 1 are 0.212, 0.579 and 0.885.
    quantiles = Quantile([0.4, 0.579])
    predicted = cal.predict(quantiles)
    assert (predicted.value[0], predicted.stderr[0]) == (0, 0)
    assert predicted.low[1] <= 0 < 1 <= predicted.high[1]
    cal.save(tmp_path / "cal")
    again = jc.load(tmp_path / "cal", model=jumping).predict(quantiles)
    np.testing.assert_array_equal([again.value, again.stderr], [predicted.value, predicted.stderr])


def test_counts_from_a_black_box_give_the_samples_mean_and_its_error():
    y = stats.poisson.ppf(GRID, 3)
    steps = np.arange(60)
    counts = jc.black_box(lambda u, rate: np.searchsorted(stats.poisson.cdf(steps, rate), u), True)
    draws = (np.arange(20_000) + 0.5) / 20_000
    cal = jc.calibrate(counts, y, 12.0, inputs=draws, contrast=Mean(), resolution=0)
    assert cal.theta == pytest.approx(y.mean(), abs=0.003)
    assert cal.stderr == pytest.approx((3 / N + 3 / 20_000) ** 0.5, rel=0.02)
    # The mean is the rate itself, so the risk is a parabola and its profile gives Wald's interval.
    assert cal.interval(method="profile") == pytest.approx(cal.interval(), abs=0.1 * cal.stderr)


def test_an_indicator_as_a_feature_has_the_error_of_the_delta_method():
    cal = calibrate()
    indicator = cal.predict(Moments(lambda y: jnp.where(y >= 1, 1.0, 0.0)))
    law = stats.norm(*cal.theta)
    assert indicator.value == pytest.approx(law.sf(1), abs=2 / cal.m**0.5)
    assert indicator.stderr == pytest.approx(law.pdf(1) * cal.stderr[0], rel=0.05)


def test_objectives_gradient_counts_what_crosses_a_jump_and_is_exact_at_a_kink():
    def simulator(x, theta):
        return jnp.where(theta[0] + x > 1, 1 - theta[1], theta[0] + x)

    y, draws = stats.norm.ppf(GRID) - 2, stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    risk = jc.objective(simulator, y, inputs=draws, contrast=Mean())
    gradient = jax.jit(jax.grad(lambda shift, drop: risk(jnp.stack([shift, drop]))))
    for shift, drop in ((0.5, 1.5), (1.5, 3.0)):
        below, density = stats.norm.cdf(1 - shift), stats.norm.pdf(1 - shift)
        mean = shift * below - density + (1 - drop) * (1 - below)
        slope = 2 * (mean + 2) * (below - drop * density)
        assert gradient(shift, drop) == pytest.approx(slope, rel=0.02)

    def kinked(x, shift):
        return jnp.where(shift + x > 1, 1, shift + x)

    risk = jc.objective(kinked, y, inputs=draws, contrast=Mean())
    slope = 2 * (np.minimum(0.5 + draws, 1).mean() + 2) * np.mean(draws < 0.5)
    with jax.enable_x64():
        assert float(jax.jit(jax.grad(risk))(0.5)) == pytest.approx(slope, rel=1e-9)


def steps_to_reach(level, rate):
    return lax.while_loop(lambda count: count * rate < level, lambda count: count + 1, 0.0)


def square_root(value):
    def rough(root):
        return jnp.abs(root**2 - value) > 1e-6 * value

    return lax.while_loop(rough, lambda root: (root + value / root) / 2, value + 1)


JUMPING = {
    "sign": lambda z, t: jnp.sign(t + z) + z,
    "astype": lambda z, t: (t * z * 1e4).astype(int),
    "argmax": lambda z, t: jnp.argmax(jnp.array([t * z, 0.3, -z])),
    "searchsorted": lambda z, t: jnp.searchsorted(jnp.array([-t, t]), z),
    "while": lambda z, t: steps_to_reach(jnp.abs(z), t),
    "scan": lambda z, t: lax.scan(lambda c, _: (jnp.where(c > t, 0, c + z), 0), z, length=3)[0],
    "arctan2": lambda z, t: jnp.arctan2(t + z, -1.0),
    "small beside a kink": lambda z, t: jnp.maximum(t + z, 0) + 0.1 * (t - z > 1),
}
CONTINUOUS = {
    "where": lambda z, t: jnp.where(t + z > 2, t + z - 2, 0),
    "abs and clip": lambda z, t: jnp.clip(jnp.abs(t + z), 0, 1),
    "signed root": lambda z, t: jnp.sign(t + z) * jnp.abs(t + z) ** 0.5,
    "interp": lambda z, t: jnp.interp(t + z, jnp.arange(-5.0, 5), jnp.sin(jnp.arange(10.0))),
    "steep": lambda z, t: jax.nn.sigmoid((t - z) * 1e4),
    "iterative solver": lambda z, t: square_root(jnp.exp(t + z)),
    "a choice that no parameter sways": lambda z, t: jnp.where(z > 0, t, z),
}


@pytest.mark.parametrize("group", [JUMPING, CONTINUOUS], ids=["jumping", "continuous"])
def test_jumps_are_told_from_kinks(group):
    def simulator(z, t, kind):
        branches = [lambda f=f: jnp.asarray(f(z, t), float) for f in group.values()]
        return lax.switch(jnp.sum(kind > jnp.arange(len(group))), branches)

    options = CalibrateOptions(inputs=stats.norm(), m=10_000, fixed=["kind"])
    for kind, name in enumerate(group):
        start = {"t": 0.5, "kind": kind}
        problem, inputs = build_calibration(simulator, GRID, None, start, options, Sampling())
        found = jumps(problem.bounded, inputs, problem.contrast, [Near(problem.start)])
        assert found == (group is JUMPING), name
