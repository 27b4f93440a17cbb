"""The vectorised functions are as accurate as the library's, and treat the edges alike."""

import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from jaxcal.numerics import elementary

EDGES = [0.0, -1.0, 1.0, np.inf, -np.inf, np.nan, 1e-300, 1e300]
COMPILED = {name: jax.jit(getattr(elementary, name)) for name in ("sin", "cos", "log", "power")}

# These functions serve a CPU alone.
pytestmark = pytest.mark.usefixtures("optimised", "on_cpu")


def computed(name, *arguments):
    with jax.enable_x64():
        return np.array(COMPILED[name](*(np.array(a, float) for a in arguments)))


def last_places(name, *arguments):
    """The greatest error, in units of the last place."""
    with mpmath.workprec(120):
        exact = [getattr(mpmath, name)(*point) for point in zip(*arguments, strict=True)]
        return max(
            abs(float(value) - true) / np.spacing(abs(float(true)))
            for value, true in zip(computed(name, *arguments), exact, strict=True)
        )


@pytest.mark.parametrize("name", ["sin", "cos"])
@pytest.mark.parametrize("reach", [1e-9, 1, 100, 9e6, 1e18])
def test_sines_are_right_to_the_last_places(name, reach):
    assert last_places(name, np.random.default_rng(0).uniform(-reach, reach, 500)) < 3


@pytest.mark.parametrize("reach", [1e-9, 1, 700])
def test_logarithms_are_right_to_the_last_place(reach):
    assert last_places("log", np.exp(np.random.default_rng(0).uniform(-reach, reach, 500))) < 1


@pytest.mark.parametrize(("reach", "largest"), [(1e-3, 99), (0.35, 99), (7, 99), (300, 2)])
def test_powers_are_right_to_the_last_places(reach, largest):
    logs, exponents = np.random.default_rng(0).uniform(-1, 1, (2, 500))
    assert last_places("power", np.exp(reach * logs), largest * exponents) < 3


@pytest.mark.parametrize("name", ["sin", "cos", "log"])
def test_edges_are_those_of_numpy(name):
    with np.errstate(all="ignore"):
        for x in EDGES:
            assert_allclose(computed(name, [x]), getattr(np, name)([x]), rtol=4e-16)


def test_edges_of_powers_are_those_of_numpy():
    with np.errstate(all="ignore"):
        for x in EDGES:
            for y in [*EDGES, 1.7, -1.7, 3]:
                assert_allclose(computed("power", [x], [y]), np.power([x], [y]), rtol=1e-15)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**5), st.sampled_from([1, 2, 3]))
def test_powers_that_are_whole_numbers_are_exact(root, exponent):
    assert computed("power", [root], [exponent]) == root**exponent
    assert computed("power", [root**2], [0.5]) == root
