"""Kernel densities and kernel sums, against log-sum-exp over every pair in NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, PartitionSpec
from scipy import special, stats

from jaxcal import kde
from jaxcal.numerics.kernel_sum import dense_log_kernel_sum, log_kernel_sum

# Shapes are shared, since compiling takes most of the time. The sizes are summed densely, by
# sorting, and on a grid; the last is prime, so that its blocks need padding.
SIZES = SMALL, MEDIUM, LARGE = 7, 5000, 20_011
PARTED = 140_009  # enough to be cut into parts
N = 60

# For large programs that run once, on little data.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})

SPREADS = {
    "normal": lambda rng, m: 10 * rng.normal(size=m),
    "narrow": lambda rng, m: 0.03 * rng.normal(size=m),
    "sharp edge": lambda rng, m: rng.uniform(0, 3, m),
    "Cauchy": lambda rng, m: 20 * rng.standard_cauchy(m),
    "one at 1e9": lambda rng, m: np.append(rng.normal(size=m - 1), 1e9),
    "one at 1e300": lambda rng, m: np.append(rng.normal(size=m - 1), 1e300),
    "clusters": lambda rng, m: rng.normal(size=m) + rng.choice([-1e13, 0, 1e5, 1e13], m),
    "sparse": lambda rng, m: rng.uniform(0, 1e7, m),
    "ties": lambda rng, m: 0.7 * rng.integers(0, 4, m),
    "offset": lambda rng, m: 1e6 + rng.normal(size=m),
}


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64():
        yield


def reference(x, y, b, w=None):
    """Return the log sums, and each sample's share and distance in bandwidths."""
    w = np.full(len(y), 1 / len(y)) if w is None else w
    with np.errstate(over="ignore", divide="ignore"):
        t = ((x[:, None] - y) / b).clip(-1e150, 1e150)
        logs = np.log(w) - t**2 / 2 - np.log(b * np.sqrt(2 * np.pi))
    return special.logsumexp(logs, axis=1), special.softmax(logs, axis=1), t


def points_among(rng, y, b):
    return np.append(rng.choice(y, N - 2) + b * rng.uniform(-6, 6, N - 2), [y.min(), y.max()])


def assert_near(actual, expected, tolerance):
    """Compare relative to the largest component."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@jax.jit
def on_device(x, y, b, cotangent):
    value, pullback = jax.vjp(kde.logpdf, x, y, b)
    return value, pullback(cotangent)


def value_and_pullback(*arguments):
    return jax.device_get(on_device(*arguments))


@pytest.mark.parametrize(
    ("spread", "m"), [*itertools.product(SPREADS, SIZES), ("Cauchy", PARTED), ("clusters", PARTED)]
)
def test_density_and_gradients_match_the_full_sum(spread, m):
    rng, b = np.random.default_rng(0), 0.76  # cells are nearly at their widest
    y = SPREADS[spread](rng, m)
    x = points_among(rng, y, b)
    expected, shares, t = reference(x, y, b)
    bulk = expected > expected.max() + np.log(1e-6)
    value, (d_x, d_y, d_b) = value_and_pullback(x, y, b, 1.0 * bulk)
    np.testing.assert_allclose(value[bulk], expected[bulk], rtol=0, atol=1e-5)
    slopes = bulk[:, None] * shares * t / b
    assert_near(d_x, -slopes.sum(1), 1e-5)
    assert_near(d_y, slopes.sum(0), 1e-5)
    assert_near(d_b, (slopes * t).sum() - bulk.sum() / b, 1e-5)


@pytest.mark.parametrize(
    ("spread", "m"),
    [
        *itertools.product(["normal", "narrow", "sharp edge", "Cauchy", "ties", "offset"], SIZES),
        ("normal", PARTED),
        ("sharp edge", PARTED),
    ],
)
def test_far_tails_keep_their_values_and_slopes(spread, m):
    y, b = SPREADS[spread](np.random.default_rng(1), m), 0.76
    distances = b * np.geomspace(5, 1000, N // 2)
    x = np.append(y.max() + distances, y.min() - distances)
    expected, shares, t = reference(x, y, b)
    value, (d_x, _, d_b) = value_and_pullback(x, y, b, np.ones(N))
    np.testing.assert_allclose(value, expected, rtol=1e-3)
    slopes = shares * t / b
    np.testing.assert_allclose(d_x, -slopes.sum(1), rtol=1e-3)
    np.testing.assert_allclose(d_b, (slopes * t).sum() - N / b, rtol=1e-3)
    # In a location and a scale, from the points on one side, so that nothing cancels.
    above = 1.0 * (x > y.max())
    d_y = value_and_pullback(x, y, b, above)[1][1]
    directions = np.stack([np.ones(m), y - np.median(y)])
    assert_near(directions @ d_y, directions @ (above @ slopes), 1e-3)


@pytest.mark.parametrize("m", SIZES)
def test_a_gap_between_clusters_keeps_its_values_and_slopes(m):
    rng, b = np.random.default_rng(7), 0.76
    y = rng.uniform(0, 3, m) + 2500 * (np.arange(m) % 2)
    x = 3 + b * np.geomspace(5, 1000, N)
    expected, shares, t = reference(x, y, b)
    value, (d_x, _, _) = value_and_pullback(x, y, b, np.ones(N))
    np.testing.assert_allclose(value, expected, rtol=1e-3)
    np.testing.assert_allclose(d_x, -(shares * t / b).sum(1), rtol=1e-3)


def test_samples_off_the_grid_count_for_any_point_that_they_reach():
    rng, b = np.random.default_rng(8), 0.76  # the grid ends 1,024 from the median
    y = np.append(rng.normal(size=LARGE - 3), [1020, 1027, -1030])
    for point in (0, 400, 600, -500, -600, 1023, 1026):
        x = np.full(N, float(point))  # alone, so that no other point calls for those samples
        value, _ = value_and_pullback(x, y, b, np.ones(N))
        np.testing.assert_allclose(value, reference(x, y, b)[0], rtol=1e-3)


@pytest.mark.parametrize("m", [MEDIUM, LARGE])
def test_without_fallbacks_a_sum_is_right_or_nan(m):
    y = np.append(np.random.default_rng(9).normal(size=m - 2), [1020, 1027])
    x = np.append(np.linspace(-5, 5, N - 3), [-100, 500, 1023])
    expected = reference(x, y, 0.76)[0]
    value = log_kernel_sum(x[:, None], y[:, None], 1 / m, np.array([0.76]), with_fallbacks=False)
    given = ~np.isnan(value)
    assert given[:-3].all()
    np.testing.assert_allclose(value[given], expected[given], rtol=0, atol=1e-5)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(
    seed=st.integers(0, 2**32),
    m=st.sampled_from(SIZES),
    tail=st.floats(0.3, 30),
    log_spread=st.floats(-3, 6),
    log_unit=st.floats(-100, 100),
    offset=st.floats(-1e9, 1e9),
)
def test_any_spread_in_any_units_matches_the_full_sum(seed, m, tail, log_spread, log_unit, offset):
    rng, b = np.random.default_rng(seed), 10**log_unit
    y = b * (offset + 10**log_spread * rng.standard_t(tail, m))
    x = points_among(rng, y, b)
    expected = reference(x, y, b)[0]
    value, gradients = value_and_pullback(x, y, b, np.ones(N))
    bulk = expected > expected.max() + np.log(1e-6)
    np.testing.assert_allclose(value[bulk], expected[bulk], rtol=0, atol=1e-5)
    assert all(np.isfinite(gradient).all() for gradient in gradients)


@pytest.mark.parametrize("m", SIZES)
def test_values_that_are_not_finite_are_never_dropped_quietly(m):
    rng = np.random.default_rng(2)
    x, y = rng.normal(size=N), rng.normal(size=m)
    y[1] = np.inf
    expected = reference(x, y, 0.5)[0]
    x[:3], expected[:3] = (np.nan, np.inf, -1e300), (np.nan, -np.inf, -np.inf)
    value, gradients = value_and_pullback(x, y, 0.5, 1.0 * np.isfinite(expected))
    np.testing.assert_allclose(value, expected, atol=1e-5)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert np.isnan(value_and_pullback(x, y, -0.5, np.ones(N))[0]).all()
    y[1] = np.nan
    value, (_, _, d_b) = value_and_pullback(x, y, 0.5, np.ones(N))
    assert np.isnan(value).all() and np.isnan(d_b)


def test_float32_sums_millions_of_ties_and_keeps_an_offset():
    counts, levels = np.array([2, 1, 1]) * 10**6, np.float32([1e4 + 0.013, 1e4 + 0.4, 5e4])
    x = np.float32([1e4, 1e4 + 1, 5e4 + 0.5, 1e4 - 12, 1e4 - 300, 1e4 + 12, 2e4])
    with jax.enable_x64(False):
        value = kde.logpdf(x, np.repeat(levels, counts), 0.3)
    assert value.dtype == np.float32
    expected = reference(x.astype(float), levels.astype(float), 0.3, counts / counts.sum())[0]
    # Subtotals of 2¹³ terms can lose 2¹³ roundings of 2⁻²⁴, of an offset's effect below one.
    np.testing.assert_allclose(value, expected, rtol=1e-3, atol=2**-11)
    np.testing.assert_allclose(value[:3], expected[:3], rtol=0, atol=2**-11)


def test_vmap_over_samples_and_bandwidths_mixes_light_and_heavy_tails():
    rng = np.random.default_rng(3)
    y = np.stack([SPREADS[name](rng, LARGE) for name in ("normal", "Cauchy")])
    x, b = np.linspace(-20, 20, 300), np.array([0.3, 0.5])
    values = quick_jit(jax.vmap(kde.logpdf, (None, 0, 0)))(x, y, b)
    for value, samples, bandwidth in zip(values, y, b, strict=True):
        np.testing.assert_allclose(value, reference(x, samples, bandwidth)[0], rtol=0, atol=1e-5)


def test_hessian_in_points_samples_weights_and_bandwidth_inside_shard_map_and_scan():
    rng = np.random.default_rng(4)
    z = np.append(rng.normal(size=LARGE - 3), [3000, 3000.1, 3001])
    x = np.append(rng.normal(size=14), [3000.5, -40])

    def objective(log_sums, theta):
        weights = jnp.exp(theta[2] * jnp.sin(z))
        return log_sums(x + theta[0], z + theta[1] * jnp.cos(z), weights, theta[3]).sum()

    def ours(x, y, w, b):
        def step(_, w):
            return None, log_kernel_sum(x[:, None], y[:, None], w, b[None])

        mesh, spec = Mesh(jax.devices()[:1], "i"), PartitionSpec("i")
        return jax.shard_map(
            lambda w: jax.lax.scan(step, None, w)[1],
            mesh=mesh,
            in_specs=spec,
            out_specs=spec,
            check_vma=False,
        )(w[None])

    def plain(x, y, w, b):
        return jax.nn.logsumexp(jax.scipy.stats.norm.logpdf(x[:, None], y, b) + jnp.log(w), axis=1)

    theta = jnp.array([0.1, 0.2, 0.3, 0.4])
    actual, expected = (
        quick_jit(jax.hessian(lambda theta, f=f: objective(f, theta)))(theta) for f in (ours, plain)
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("function", "m"), [(log_kernel_sum, LARGE), (dense_log_kernel_sum, MEDIUM)]
)
def test_samples_without_weight_are_padding(function, m):
    rng = np.random.default_rng(5)
    x, y, w = np.linspace(-9, 50, 131), rng.normal(size=m), rng.exponential(size=m)
    y[:500], w[:500] = np.append(np.linspace(5, 60, 499), np.nan), 0

    @quick_jit
    def run(y, w):
        value, pullback = jax.vjp(lambda *a: function(x[:, None], *a), y[:, None], w, jnp.ones(1))
        return value, pullback(1.0 * (np.abs(x) < 3))

    value, (_, d_w, _) = run(y, w)
    expected, shares, _ = reference(x, y[500:], 1.0, w[500:])
    np.testing.assert_allclose(value, expected, rtol=1e-3)
    assert_near(d_w, np.append(np.zeros(500), shares[np.abs(x) < 3].sum(0) / w[500:]), 1e-5)
    value, (d_y, d_w, d_b) = run(y, 0 * w)
    assert np.isneginf(value).all() and not (d_y.any() or d_w.any() or d_b.any())


def test_several_dimensions_use_a_product_kernel():
    rng = np.random.default_rng(6)
    x, y, b = 5 * rng.normal(size=(2, 67, 3)), rng.normal(size=(2003, 3)), np.array([0.2, 1, 3])
    logs = stats.norm.logpdf(x[..., None, :], y, b).sum(-1)
    expected = special.logsumexp(logs, axis=-1) - np.log(len(y))
    np.testing.assert_allclose(kde.logpdf(x, y, b), expected, rtol=1e-12)


def test_the_dense_gradient_holds_no_array_of_all_pairs():
    m, n = 10**6, 10**4
    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in ((n, 2), (m, 2), (m,), (2,))]
    gradient = jax.grad(lambda *a: dense_log_kernel_sum(*a).sum(), (0, 1, 2, 3))
    every_pass = {"xla_disable_hlo_passes": ""}  # one might move such an array out of its loop
    memory = jax.jit(gradient).lower(*shapes).compile(every_pass).memory_analysis()
    assert memory.temp_size_in_bytes < 8 * 20 * (m + n)


def test_lists_integers_and_pandas_are_accepted():
    expected = stats.norm.logpdf([[1, 2], [3, 4]], 2, 3)
    np.testing.assert_allclose(kde.logpdf([[1, 2], [3, 4]], [2], 3), expected)
    np.testing.assert_allclose(kde.logpdf(pd.Series([1, 2]), pd.Series([2]), 3), expected[0])
    np.testing.assert_allclose(kde.logpdf([[1], [2]], pd.DataFrame({"y": [2]}), [3]), expected[0])
    np.testing.assert_allclose(jax.jacfwd(lambda y: kde.logpdf(1, [y], 3))(2.0), -1 / 9)
    assert kde.logpdf([], np.zeros(LARGE), 1).shape == (0,)
    with jax.enable_x64(False):
        value = kde.logpdf(2**40, [2**40], 2**33)
    np.testing.assert_allclose(value, stats.norm.logpdf(0, 0, 2**33), rtol=1e-6)


@pytest.mark.parametrize(
    ("points", "samples", "bandwidth", "message"),
    [
        (0, [], 1, "empty"),
        (0, 1, 1, "samples must have shape"),
        (0, np.zeros((2, 2, 2)), 1, "samples must have shape"),
        ([0, 0, 0], np.zeros((4, 2)), 1, "points must have shape"),
        ([0, 0], np.zeros((4, 2)), [1, 1, 1], "bandwidth must be a scalar"),
        (1j, [0], 1, "points must be real"),
        *[(0, [0], b, "positive and finite") for b in (0, -1, np.nan, np.inf)],
    ],
)
def test_bad_input_is_explained_also_under_jit(points, samples, bandwidth, message):
    def call():
        return kde.logpdf(points, samples, bandwidth)

    for function in call, jax.jit(call):
        with pytest.raises(ValueError, match=message):
            function()
