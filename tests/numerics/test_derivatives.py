"""Jacobians by each route, and order statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcal.numerics import derivatives
from jaxcal.numerics.order import at_positions, smallest


@pytest.mark.parametrize("rate", [-1.0, 1j])
@pytest.mark.parametrize(
    "route", [derivatives.forward_columns, derivatives.reverse_columns, derivatives.reverse_rows]
)
def test_every_route_gives_the_jacobian(route, rate):
    x = np.linspace(0, 1, 301 * 2).reshape(301, 2)
    curve = np.exp(rate * 3 * x)
    value, columns = jax.jit(lambda t: route(lambda t: t[0] * jnp.exp(rate * t[1] * x), t))(
        jnp.array([2.0, 3.0])
    )
    assert_allclose(value, 2 * curve, atol=1e-5)
    assert_allclose(columns, [curve, 2 * rate * x * curve], atol=1e-5)


def test_differences_are_one_sided_at_the_edge_of_the_domain():
    def half_line(theta):
        return jnp.where(theta < 0, jnp.nan, 3 * theta)

    assert_allclose(derivatives.central(half_line, jnp.zeros(1), jnp.array([0.125])), [[3]])


def test_order_statistics_equal_those_of_a_sort():
    values = np.array([3, -0.0, np.inf, -2.5, 3, 1e-30, -np.inf, 0, -1e30], np.float32)
    assert np.array_equal(jax.jit(smallest)(values, np.arange(9)), np.sort(values))


def test_fractional_ranks_interpolate_and_have_a_gradient():
    value, gradient = jax.jit(jax.value_and_grad(at_positions))(jnp.array([5.0, 1, 9, 2]), 1.25)
    assert value == 2.75
    assert gradient.tolist() == [0.25, 0, 0, 0.75]


@pytest.mark.usefixtures("on_cpu")  # an accelerator has room for more at once
def test_a_large_inner_array_is_differentiated_in_blocks_with_flat_memory():
    x, centres = np.linspace(0, 50, 1000), np.arange(101) / 2

    def lines(centres):
        return jnp.sum(1 / (1 + (x - centres[:, None]) ** 2), axis=0)

    program = jax.jit(lambda t: derivatives.forward_columns(lines, t)).lower(centres).compile()
    gaps = x - centres[:, None]
    assert_allclose(program(centres)[1], 2 * gaps / (1 + gaps**2) ** 2, atol=1e-5)
    assert program.memory_analysis().temp_size_in_bytes < 20 * 4 * gaps.size
