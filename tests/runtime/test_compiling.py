"""However a program is cut into kernels and laid over lanes, it gives the same result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.numerics import kernels
from jaxcal.runtime import programs
from jaxcal.runtime.programs import run
from tests.base_fit import START, X, Y, assert_base, decay
from tests.runtime import jobs

POINTS = np.linspace(0.1, 3, 48)
TABLE = np.exp(-np.linspace(0, 9, 3000))

pytestmark = [pytest.mark.usefixtures("optimised"), pytest.mark.usefixtures("on_cpu")]


def varied(x, t):
    """Operations of many kinds, some of which no kernel can hold."""
    roots = lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, (c[1] + x / c[1]) / 2), (0, x))
    return [
        jnp.sin(t[0] * x) * jnp.cos(1e9 * x) + jnp.log(x) * x ** t[1],
        jnp.interp(x * t[1], np.linspace(0, 9, 3000), TABLE) + jnp.cumsum(x * t[0]),
        jnp.abs(t[0] / (1 + 1j * x * t[1])) + special.erf(x * t[1]) + special.gammaln(x + t[0]),
        jnp.sort(jnp.sin(9 * x * t[0])).at[3].set(t[1]) + jnp.fft.irfft(jnp.fft.rfft(x * t[1])),
        lax.cond(t[0] > 0, lambda: roots[1] * t[0], lambda: x) + jnp.polyval(t, x),
        jax.random.normal(jax.random.key(1), x.shape) * t[0] + x[:0].sum() + x[jnp.argmax(x)],
        jnp.outer(x, t) @ t + jnp.sum(TABLE * t[0]) + jnp.exp(x.astype(jnp.float16)),
    ]


def varied_with_slopes(x, t):
    return varied(x, t), jax.jacfwd(varied, 1)(x, t)


def test_kernels_and_swaps_change_no_value():
    arguments = POINTS, np.array([1.3, 0.7])
    found = run(varied_with_slopes, "float64", *arguments, small=True)
    with jax.enable_x64():
        wanted = jax.device_get(jax.jit(varied_with_slopes)(*arguments))
    for own, plain in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert_allclose(own, plain, rtol=1e-13, atol=1e-14)


def with_idle_inputs(x, whole):
    """XLA simplifies one input of each kernel away, and finds that another is constant."""

    def step(_, carry):
        values, constant = carry
        values = jnp.sort(values)
        for _ in range(30):
            values = values + constant + whole * 0
        return values, constant

    return lax.fori_loop(0, 2, step, (x, jnp.ones_like(x)))[0]


def test_a_kernel_survives_inputs_that_turn_out_unused_or_constant():
    assert_allclose(run(with_idle_inputs, "float64", X, np.arange(25), small=True), X + 60)


def test_a_small_fit_is_one_kernel_whatever_its_options():
    if not kernels.available():
        pytest.skip("kernels need a CPU and a JAX that was tried")
    jc.fit(decay, X, Y, START, sigma=np.eye(25) + 0.1, bounds=(-9, 9), fixed=["c"])
    text = max(programs._programs.values(), key=lambda p: p.last_used).executable.as_text()
    entry = text[text.index("\nENTRY") :]
    assert entry.count(" call(") == 1
    assert "xla_cpu_small_call" in entry
    assert " while(" not in entry


def solves(matrix, sides):
    return [
        jax.scipy.linalg.solve_triangular(matrix, sides, lower=lower, trans=trans)
        for lower in (False, True)
        for trans in "NT"
    ]


def test_a_small_triangular_solve_reads_only_its_triangle():
    random = np.random.default_rng(0)
    matrix, sides = random.normal(size=(9, 9)) + 5 * np.eye(9), random.normal(size=(9, 2))
    wanted = [
        scipy.linalg.solve_triangular(matrix, sides, lower=lower, trans=trans)
        for lower in (False, True)
        for trans in "NT"
    ]
    assert_allclose(run(solves, "float64", matrix, sides), wanted, atol=1e-14)


def test_stacks_of_matrices_on_every_thread_do_not_hang(launch, tmp_path):
    assert launch("stacks", tmp_path).wait(timeout=300) == 0, (tmp_path / "log").read_text()
    found = np.load(tmp_path / "found.npz")
    assert_allclose(found["slopes"], jobs.SLOPES, rtol=1e-9)
    assert found["converged"].all()


def stepped(x, a, k, c):
    """The decay, a step at a time."""
    factors = jnp.exp(-k * jnp.diff(x, prepend=0))
    return lax.scan(lambda level, factor: (level * factor,) * 2, a, factors)[1] + c


@pytest.mark.parametrize("layout", ["a loop in the model", "no kernels"])
def test_fits_in_lanes_equal_those_in_turn(layout, monkeypatch):
    # The last rows need many steps, and then care.
    ys = Y * np.append(np.linspace(1, 2, 35), [20, 1e6])[:, None]
    wanted = jc.fit_many(decay, X, ys, START)
    assert_base(wanted[0])
    if layout != "a loop in the model":
        monkeypatch.setattr(kernels, "available", lambda: False)
    fits = jc.fit_many(stepped if layout == "a loop in the model" else decay, X, ys, START)
    assert_allclose(fits.theta, wanted.theta, rtol=1e-9)
    assert_allclose(fits.stderr, wanted.stderr, rtol=1e-8)


def test_batches_of_nearby_sizes_share_a_program():
    jc.fit_many(decay, X, np.tile(Y, (37, 1)), START)
    known = set(programs._programs)
    fits = jc.fit_many(decay, X, np.tile(Y, (50, 1)), START)
    assert set(programs._programs) == known
    assert_base(fits[49])
