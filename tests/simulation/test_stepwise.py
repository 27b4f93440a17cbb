"""A calibration that is solved from the host, against the same one in JAX alone."""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.contrasts import L2Density, LogDensity, Moments
from jaxcal.runtime import devices, programs
from jaxcal.runtime.programs import run
from jaxcal.runtime.stages import run_stage
from jaxcal.simulation import objective, stepwise
from jaxcal.simulation.contrasts.protocol import Matcher, Sample
from jaxcal.simulation.contrasts.warps import through_quantiles
from tests.compiler import optimiser

RANDOM = np.random.default_rng(0)
Y = np.exp(0.3 + 0.8 * RANDOM.normal(size=400))
MANY = RANDOM.normal(size=2**20)


def lognormal(x, theta):
    return jnp.exp(theta[0] + theta[1] * x)


@pytest.fixture(scope="module")
@optimiser(on=True)  # its programs run a million draws in most of these tests
def large(on_cpu):
    return jc.calibrate(lognormal, Y, [0.0, 1.0], inputs=MANY)


def assert_alike(found, expected, shift, rtol):
    assert (np.abs(found.theta - expected.theta) <= shift * expected.stderr).all()
    assert_allclose(found.stderr, expected.stderr, rtol=rtol)


def test_sorted_draws_give_the_same_calibration(large):
    ordered = jc.calibrate(lognormal, Y, [0.0, 1.0], inputs=np.sort(MANY))
    assert_alike(ordered, large, shift=1e-3, rtol=0.01)
    assert_allclose(ordered.simulation_share, large.simulation_share, rtol=0.1)


def test_steps_on_a_part_of_the_draws_end_where_those_on_all_do(large, monkeypatch):
    monkeypatch.setattr(stepwise, "_LEAST_TYPICAL", len(MANY))
    assert_alike(large, jc.calibrate(lognormal, Y, [0.0, 1.0], inputs=MANY), 3e-4, 1e-4)


def test_a_part_of_the_draws_gives_the_errors_of_all(large, monkeypatch):
    monkeypatch.setattr(objective, "_ENOUGH_FOR_ERRORS", len(MANY))
    whole = jc.calibrate(lognormal, Y, [0.0, 1.0], inputs=MANY)
    assert (whole.stderr != large.stderr).all()
    assert_alike(large, whole, shift=0, rtol=0.01)
    assert_allclose(large.simulation_share, whole.simulation_share, rtol=0.1)


@pytest.mark.parametrize("cores", [1, 3, 16])
def test_the_number_of_cores_changes_only_rounding(large, monkeypatch, cores):
    monkeypatch.setattr(devices, "cores", lambda: cores)
    assert_alike(jc.calibrate(lognormal, Y, [0.0, 1.0], inputs=MANY), large, 1e-9, 1e-9)


def test_the_estimate_is_stationary_on_all_draws(large):
    with jax.enable_x64():
        risk = jc.objective(lognormal, Y, inputs=MANY)
        gradient = len(Y) * np.asarray(jax.jit(jax.grad(risk))(large.theta))
    assert gradient @ large.cov @ gradient < 1e-3**2


def test_a_failure_in_the_last_draw_is_found(large):
    with pytest.raises(ValueError, match="not finite at the start for 1 of the draws"):
        jc.calibrate(lognormal, Y, [0.0, 1.0], inputs=np.append(MANY[:-1], 1e3))


def test_a_sample_of_another_size_compiles_nothing(large):
    compiled = set(programs._programs)
    other = jc.calibrate(lognormal, Y[:-7], [0.0, 1.0], inputs=MANY)
    assert set(programs._programs) == compiled
    assert_alike(other, large, shift=0.5, rtol=0.05)


@pytest.mark.parametrize("high", [0.6, 0.7])  # which float32 rounds up, and down
def test_a_bound_holds_in_single_precision_without_the_fallbacks(high, monkeypatch):
    monkeypatch.delattr("jaxcal.solve.gauss_newton.polish")
    monkeypatch.delattr("jaxcal.runtime.single.search_starts")
    options = {"inputs": MANY[:5000], "bounds": (-1, high)}
    single = jc.calibrate(lognormal, Y, [0.0, 0.5], dtype="float32", **options)
    assert single.theta[1] == pytest.approx(high, rel=1e-7)
    assert_alike(single, jc.calibrate(lognormal, Y, [0.0, 0.5], **options), 0.02, 0.01)


def test_a_root_of_zero_gives_the_calibration_of_its_plain_form():
    def rooted(x, t):
        return t[0] * x + jnp.sqrt(t[1] * jnp.maximum(x, 0))

    def plain(x, t):
        return t[0] * x + jnp.sqrt(t[1]) * jnp.sqrt(jnp.maximum(x, 0))

    z = MANY[-400:]
    y, options = z + np.sqrt(3 * np.maximum(z, 0)), {"inputs": MANY[:5000]}
    found, expected = (jc.calibrate(f, y, [2.0, 1.0], **options) for f in (rooted, plain))
    assert_alike(found, expected, shift=1e-3, rtol=1e-4)


def test_the_draws_are_freed_with_the_result(large):
    cal = jc.calibrate(lognormal, Y, [0.0, 1.0], inputs=MANY)
    draws = weakref.ref(cal._simulation.draws)
    del cal
    assert draws() is None


def test_features_are_taken_as_they_are_now():
    def powers(exponent):
        held = [exponent]
        return held, Moments(lambda y: jnp.array([y, y ** held[0]]))

    held, first = powers(2)
    expected = jc.calibrate(lognormal, Y, [0.0, 1.0], inputs=MANY[:5000], contrast=first)
    held[0] = 3
    # The contrast is equal to what the first was, and the new simulator makes it be traced again.
    found = jc.calibrate(
        lambda x, t: lognormal(x, t), Y, [0.0, 1.0], inputs=MANY[:5000], contrast=powers(2)[1]
    )
    assert_alike(found, expected, 1e-9, 1e-9)


def by_autodiff(matcher, summaries, changes, vectors):
    matcher.in_numpy = False
    return derivatives(matcher, summaries, changes, vectors)


def derivatives(matcher: Matcher, summaries, changes, vectors):
    scores = matcher.scores(summaries, changes, matcher.sample.own_weights)
    return (
        matcher.risk_and_slope(summaries)[1],
        matcher.curvature_along(summaries, changes),
        scores - scores.mean(axis=1, keepdims=True),
        matcher.transposed_rows(summaries, vectors),
    )


@pytest.mark.parametrize(
    ("contrast", "d"), [(LogDensity(), 1), (L2Density(), 1), (LogDensity(), 3)]
)
def test_closed_form_derivatives_are_those_of_autodiff(contrast, d):
    random = np.random.default_rng(d)
    y, outputs = random.gamma(3, size=(2, 200, d))
    weights = random.uniform(0.5, 1.5, 200)
    sample = Sample(y, np.zeros(200, int), outputs[None], 1e4, 200, False, d == 1, None, weights)
    matcher = contrast.match(sample)
    frame = jax.tree.map(lambda leaf: leaf[0], matcher.summary.frames)
    summaries = matcher.summary.summarise(frame, outputs, np.full(200, 1 / 200))[None]
    changes = summaries * random.normal(size=(2, *summaries.shape))
    arguments = matcher, summaries, changes, random.normal(size=(2, summaries.size))
    expected = run_stage(by_autodiff, "float64", *arguments)
    for found, wanted in zip(derivatives(*arguments), expected, strict=True):
        assert_allclose(found, wanted, rtol=1e-8, atol=1e-10 * np.abs(wanted).max())


def warped(ordered):
    return through_quantiles(ordered, len(ordered), 1e5, 1e-12 * ordered.std(), ordered.std())(
        ordered
    )


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1), st.floats(0.05, 6), st.floats(0, 0.6), st.booleans())
def test_the_warp_is_the_same_in_numpy_and_in_jax(seed, sigma, tied, has_low_mode):
    random = np.random.default_rng(seed)
    y = np.exp(sigma * random.normal(size=300))
    y[: int(300 * tied)] = 1.0
    y[-60:] *= 1e-9 if has_low_mode else 1
    with np.errstate(all="ignore"):
        assert_allclose(warped(np.sort(y)), run(warped, "float64", np.sort(y)), atol=1e-7)
