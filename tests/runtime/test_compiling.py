"""However a program is tuned and laid over lanes, it gives the same result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.runtime import cpu_tuning, programs
from jaxcal.runtime.programs import run
from tests.base_fit import START, X, Y, assert_base, decay
from tests.compiler import optimiser
from tests.runtime import jobs

POINTS = np.linspace(0.1, 3, 48)
TABLE = np.exp(-np.linspace(0, 9, 3000))

pytestmark = pytest.mark.usefixtures("on_cpu")


def varied(x, t):
    """Operations of many kinds."""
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


@optimiser(on=True)
def test_tuning_changes_no_value():
    arguments = POINTS, np.array([1.3, 0.7])
    found = run(varied_with_slopes, "float64", *arguments)
    with jax.enable_x64():
        wanted = jax.device_get(jax.jit(varied_with_slopes)(*arguments))
    for own, plain in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        assert_allclose(own, plain, rtol=1e-13, atol=1e-14)


def test_a_fit_is_right_without_any_tuning(monkeypatch):
    monkeypatch.setattr(cpu_tuning, "ENABLED", False)
    monkeypatch.delattr(cpu_tuning, "options")
    monkeypatch.setattr(programs, "_programs", {})
    assert_base(jc.fit(decay, X, Y, START))


def test_stacks_of_matrices_on_every_thread_do_not_hang(launch, tmp_path):
    assert launch("stacks", tmp_path).wait(timeout=300) == 0, (tmp_path / "log").read_text()
    found = np.load(tmp_path / "found.npz")
    assert_allclose(found["slopes"], jobs.SLOPES, rtol=1e-9)
    assert found["converged"].all()


def stepped(x, a, k, c):
    """The decay, a step at a time."""
    factors = jnp.exp(-k * jnp.diff(x, prepend=0))
    return lax.scan(lambda level, factor: (level * factor,) * 2, a, factors)[1] + c


def test_a_model_with_a_loop_gives_the_same_fits_in_lanes():
    ys = Y * np.append(np.linspace(1, 2, 36), 20)[:, None]  # the last row needs many steps
    wanted = jc.fit_many(decay, X, ys, START)
    assert_base(wanted[0])
    fits = jc.fit_many(stepped, X, ys, START)
    assert_allclose(fits.theta, wanted.theta, rtol=1e-9)
    assert_allclose(fits.stderr, wanted.stderr, rtol=1e-8)


def test_batches_of_nearby_sizes_share_a_program():
    jc.fit_many(decay, X, np.tile(Y, (37, 1)), START)
    known = set(programs._programs)
    fits = jc.fit_many(decay, X, np.tile(Y, (50, 1)), START)
    assert set(programs._programs) == known
    assert_base(fits[49])
