"""Models that JAX cannot trace, or can differentiate only in reverse."""

import math

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc
from tests.base_fit import START, STDERR, THETA, X, Y, assert_base, numpy_decay


def assigning(x, a, k, c):
    x[0] = a
    return x


@pytest.mark.parametrize(
    ("model", "spelling"),
    [
        (numpy_decay, r"jnp\.exp"),
        (lambda x, a, k, c: math.exp(k) * x, r"jnp\.exp"),
        (lambda x, a, k, c: x if a > 0 else -x, r"jnp\.where"),
        (lambda x, a, k, c: x[x > a], r"jnp\.where"),
        (assigning, r"\.at\[i\]"),
    ],
)
def test_code_that_is_not_jax_is_explained_by_every_entry_point(model, spelling):
    for call in (
        lambda: jc.fit(model, X, Y, START),
        lambda: jc.fit_many(model, X, [Y], START),
        lambda: jc.solver(model, START)(X, Y),
    ):
        with pytest.raises(TypeError, match=f"{spelling}.*black_box"):
            call()


def test_indexing_with_inputs_is_explained():
    with pytest.raises(TypeError, match=r"astype\(int\)"):
        jc.fit(lambda i, p: p[i], [0, 1, 1], [1, 2, 3], [0, 0])


class Program:
    """One black box, so one compilation, whose behaviour each test sets."""

    def __init__(self):
        self.box = jc.black_box(self.run)

    def run(self, x, a, k, c):
        self.calls.append((a, k, c))
        return self.behaviour(x, a, k, c)

    def fit(self, behaviour, y=Y, start=START, **options):
        self.behaviour, self.calls = behaviour, []
        return jc.fit(self.box, X, y, start, **options)


@pytest.fixture(scope="module")
def program():
    return Program()


def test_a_black_box_gives_the_base_fit_in_few_calls(program):
    fit = program.fit(numpy_decay)
    assert_allclose((fit.theta - THETA) / STDERR, 0, atol=1e-4)
    assert_allclose(fit.stderr, STDERR, rtol=1e-5)
    assert len(set(program.calls)) == len(program.calls) <= 50
    assert_allclose(fit.predict(X).stderr, fit.sigma * np.sqrt(fit.leverage), rtol=1e-5)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_a_black_box_does_not_depend_on_units(program, unit):
    units = np.array([unit, 1, unit])
    fit = program.fit(numpy_decay, Y * unit, START * units)
    assert_allclose([fit.theta, fit.stderr] / units, [THETA, STDERR], rtol=1e-5)


@pytest.mark.parametrize("form", ["{:.6e}", "{:.6f}", "{:.5g}"])
def test_outputs_that_passed_through_text_still_fit(program, form):
    fit = program.fit(lambda *given: [float(form.format(v)) for v in numpy_decay(*given)])
    assert_allclose((fit.theta - THETA) / STDERR, 0, atol=0.05)
    assert_allclose(fit.stderr, STDERR, rtol=0.02)
    assert len(program.calls) <= 100


@pytest.mark.parametrize("failing_call", [1, 3, 10])
def test_an_exception_in_a_black_box_reaches_the_caller(program, failing_call):
    def fragile(*given):
        if len(program.calls) == failing_call:
            raise OSError("the disk is full")
        return numpy_decay(*given)

    with pytest.raises(OSError, match="the disk is full"):
        program.fit(fragile)
    assert len(program.calls) == failing_call
    assert program.fit(numpy_decay).converged


def test_a_black_box_is_called_only_inside_the_bounds(program):
    fit = program.fit(numpy_decay, bounds={"c": (0, 0.45)})
    assert_allclose(fit.theta, [2.5224204422, 1.2127308263, 0.45], rtol=1e-6)
    fit.interval(method="profile")
    assert all(0 <= c <= 0.45 for _, _, c in program.calls)


def test_a_black_box_may_write_to_its_arguments(program):
    def careless(x, a, k, c):
        x *= -k
        return a * np.exp(x) + c

    assert_allclose(program.fit(careless).theta, THETA, rtol=1e-6)


@pytest.mark.parametrize("form", ["{!r}", "{:.6e}"])
def test_a_black_box_shows_its_redundant_parameters(program, form):
    def redundant(x, a, b, c):
        return [float(form.format(v)) for v in numpy_decay(x, a * b**2, THETA[1], c).tolist()]

    with pytest.warns(jc.IdentifiabilityWarning, match="determine a, k:"):
        assert np.isfinite(program.fit(redundant).stderr[2])


def test_a_black_box_is_refused_where_pure_jax_is_needed(program):
    with pytest.raises(TypeError, match="not pure JAX"):
        jc.solver(program.box, START)(X, Y)
    with pytest.raises(TypeError, match="whole model"):
        jc.fit(lambda x, p: 2 * program.box(x, *p), X, Y, START)


def test_a_custom_vjp_gives_the_base_fit():
    exp = jax.custom_vjp(lambda z: jnp.exp(z))
    exp.defvjp(lambda z: (jnp.exp(z),) * 2, lambda value, g: (value * g,))
    assert_base(jc.fit(lambda x, a, k, c: a * exp(-k * x) + c, X, Y, START))


def linear_field(t, y, rates):
    return jnp.dot(rates, y)


def integrate(rates, times, first, **options):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(linear_field),
        diffrax.Tsit5(),
        0.0,
        times[-1],
        0.01,
        first,
        args=rates,
        saveat=diffrax.SaveAt(ts=times),
        stepsize_controller=diffrax.PIDController(rtol=1e-10, atol=1e-10),
        **options,
    ).ys


def test_diffrax_with_its_default_adjoint_gives_the_fit_of_the_closed_form():
    fit = jc.fit(lambda t, a, k, c: integrate(-k, t, a) + c, X, Y, START)
    assert_allclose([fit.theta, fit.stderr], [THETA, STDERR], rtol=1e-7)


def test_alpha_pinene_is_found_from_a_start_of_zeros(data):
    def species(times, p):
        sources, products = np.eye(5)[[0, 0, 2, 2, 4]], np.eye(5)[[1, 2, 3, 4, 2]]
        rates = (products - sources).T * p @ sources
        first = jnp.array([100.0, 0, 0, 0, 0])
        return integrate(rates, times, first, adjoint=diffrax.ForwardMode(), throw=False)

    table = np.loadtxt(data / "alpha_pinene.csv", delimiter=",", skiprows=1)
    fit = jc.fit(species, table[:, 0], table[:, 1:], np.zeros(5))
    assert fit.rss == pytest.approx(19.872167, abs=1e-6)
    assert_allclose(fit.theta * 1e5, [5.925849, 2.963402, 2.047284, 27.44679, 3.99795], rtol=1e-6)
