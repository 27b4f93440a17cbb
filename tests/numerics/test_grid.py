import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.interpolate import BSpline, NdBSpline

from jaxcal.numerics import grid, layout, scatter_add
from jaxcal.numerics.elementary import asinh

SPLINE = BSpline.basis_element(np.arange(-2, 3), extrapolate=False)


@settings(derandomize=True, deadline=None)
@given(st.floats(-1e17, 1e17))
def test_asinh_and_its_slope_are_right_to_rounding(u):
    with jax.enable_x64():
        value, slope = map(float, jax.value_and_grad(asinh)(u))
    assert value == pytest.approx(np.arcsinh(u), rel=1e-15, abs=1e-15)
    assert slope == pytest.approx(1 / np.hypot(1, u), rel=1e-15)


@pytest.mark.parametrize(("d", "p"), [(1, 3), (2, 2), (2, 7)])
def test_masses_and_their_derivatives_are_those_of_the_spline(d, p):
    random = np.random.default_rng(0)
    positions, moves, weights = (
        random.uniform(2, 13, (50, d)),
        random.normal(size=(p, 50, d)),
        random.random(50),
    )

    def reference(positions):
        bases = np.nan_to_num(SPLINE(positions.T[..., None] - np.arange(16)))
        return weights @ bases[0] if d == 1 else bases[0].T * weights @ bases[1]

    with jax.enable_x64():
        masses, *changes = np.array(
            jax.jit(grid.spread_linearised, static_argnums=3)(positions, moves, weights, 16)
        )
    np.testing.assert_allclose(masses, reference(positions), atol=1e-14)
    for change, move in zip(changes, 1e-6 * moves, strict=True):
        np.testing.assert_allclose(
            change, (reference(positions + move) - reference(positions - move)) / 2e-6, atol=1e-8
        )


def test_a_gpus_copies_of_the_table_sum_to_the_same():
    index = np.random.default_rng(0).integers(7, size=1000)
    windows = jnp.arange(1000.0)[:, None] * jnp.array([1, 2])
    with layout.using(layout.ACCELERATOR):
        assert scatter_add.copies_for(1000, (8,)) > 1
        sums = scatter_add.sum_windows(jnp.array(index)[:, None], windows, (8,))
    np.testing.assert_array_equal(sums, np.convolve(np.bincount(index, np.arange(1000)), [1, 2]))


@pytest.mark.parametrize("d", [1, 2])
def test_lanes_that_are_interleaved_keep_their_own_grids(d):
    random = np.random.default_rng(0)
    positions, moves = random.uniform(0, 12, (3, 2, 40, d)), random.normal(size=(2, 2, 40, d))
    weights = random.random(40)

    def spread(positions, moves):
        return grid.spread_linearised(positions, moves, weights, 12)

    def nested(chosen):
        with layout.using(chosen), jax.enable_x64():
            return jax.jit(jax.vmap(jax.vmap(spread), (0, None)))(positions, moves)

    np.testing.assert_allclose(nested(layout.ACCELERATOR), nested(layout.CPU), atol=1e-13)


def test_a_batch_of_samples_is_spread_as_each_is_alone():
    random = np.random.default_rng(0)
    positions, moves = random.uniform(-1, 17, (2, 50, 1)), random.normal(size=(4, 50, 1))

    def masses(positions):
        return grid.spread_linearised(positions, moves, jnp.ones(50), 16)

    with jax.enable_x64():
        together, alone = jax.jit(jax.vmap(masses))(positions), jax.jit(masses)(positions[1])
    np.testing.assert_allclose(together[1], alone, atol=1e-13)


@pytest.mark.parametrize("d", [1, 2])
def test_interpolation_and_its_derivatives_are_those_of_the_spline(d):
    random = np.random.default_rng(0)
    positions, table = random.uniform(2, 13, (50, d)), random.normal(size=(16,) * d)
    reference = NdBSpline((np.arange(-2, 18),) * d, table, 3)

    def value(position):
        return grid.interpolate(table[None], position[None])[0, 0]

    with jax.enable_x64():
        values, slopes, bends = (
            np.array(jax.jit(jax.vmap(f))(positions))
            for f in (value, jax.grad(value), jax.hessian(value))
        )
    first, last = np.eye(d, dtype=int)[[0, -1]]
    np.testing.assert_allclose(values, reference(positions), atol=1e-14)
    np.testing.assert_allclose(slopes[:, -1], reference(positions, nu=last), atol=1e-13)
    np.testing.assert_allclose(bends[:, 0, -1], reference(positions, nu=first + last), atol=1e-13)
