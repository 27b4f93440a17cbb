"""A batch of fits equals its rows fitted one at a time."""

import copy
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.numerics import layout
from tests.base_fit import START, X, Y, assert_same, changed, decay, numpy_decay
from tests.compiler import optimiser

COUNT = 37
RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.uniform([1, 0.5, 0.2], [4, 3, 1], (COUNT, 3))
YS = numpy_decay(X, *TRUTH.T[..., None]) + 0.02 * RANDOM.normal(size=(COUNT, 25))
XS = X * RANDOM.uniform(0.8, 1.2, (COUNT, 1))
SIGMAS = RANDOM.uniform(0.01, 0.03, (COUNT, 25))


def assert_rows(fits, single, rows=range(COUNT)):
    """The batch's arrays, and its members, are those of `single(i)`."""
    low, high = fits.interval(0.9)
    for i in rows:
        wanted, member = single(i), fits[i]
        assert_same(member, wanted)
        for name in ("theta", "stderr", "rss", "sigma", "dof", "converged"):
            assert_allclose(getattr(fits, name)[i], getattr(wanted, name), rtol=1e-8, err_msg=name)
        assert_allclose(fits.cov[i], wanted.cov, rtol=1e-7)
        assert_allclose([low[i], high[i]], wanted.interval(0.9), rtol=1e-8)
        assert_allclose(member.fitted, wanted.fitted, rtol=1e-8)
        assert_allclose(member.leverage, wanted.leverage, rtol=1e-7)


def test_each_row_equals_its_own_fit():
    fits = jc.fit_many(decay, X, YS, START)
    assert_rows(fits, lambda i: jc.fit(decay, X, YS[i], START))
    assert len(fits) == len(list(fits)) == COUNT
    assert_same(fits[-1], fits[COUNT - 1])
    with pytest.raises(IndexError):
        fits[COUNT]


def test_parameters_keep_the_order_of_a_dict_inside_a_tuple():
    fits = jc.fit_many(lambda x, p: p[0]["b"] * x + p[0]["a"], X, YS[:2], ({"b": 1, "a": 1},))
    assert fits.names == ("theta[0].b", "theta[0].a")
    assert_allclose(fits.cov[0], np.polyfit(X, YS[0], 1, cov=True)[1])


def test_bad_rows_get_their_own_status_and_one_warning_of_each_kind():
    ys = YS.copy()
    ys[2], ys[5], ys[8, 3], ys[11] = np.nan, 1.0, np.inf, 1e200
    with pytest.warns(jc.JaxcalWarning) as caught:
        fits = jc.fit_many(decay, X, ys, START)
    assert [w.category for w in caught] == [jc.ConvergenceWarning, jc.IdentifiabilityWarning]
    assert "3 of 37" in str(caught[0].message)
    assert fits.status[[2, 8, 11]].tolist() == [jc.Status.BAD_DATA] * 2 + [jc.Status.NOT_FINITE]
    assert np.isnan(fits.theta[[2, 8, 11]]).all() and np.isnan(fits.stderr[[2, 8, 11]]).all()
    assert np.isinf(fits.stderr[5, 1]) and np.isinf(fits[5].stderr[1])
    assert not fits[2].converged
    good = np.setdiff1d(range(COUNT), [2, 5, 8, 11])
    assert_rows(fits, lambda i: jc.fit(decay, X, YS[i], START), good)
    derived = fits.derive(lambda p: jnp.log(2) / p[1], level=0.9)
    assert np.isnan(derived.stderr[2])
    for i in good:
        wanted = fits[i].derive(lambda p: jnp.log(2) / p[1], level=0.9)
        assert_allclose([derived.low[i], derived.high[i]], [wanted.low, wanted.high], rtol=1e-10)


def test_slow_rows_are_finished_and_rows_out_of_steps_are_counted():
    ys = changed(YS, 4, numpy_decay(X, 300, 0.01, -299) + 1e-4 * np.sin(9 * X))
    fits = jc.fit_many(decay, X, ys, START)
    assert fits.steps[4] > 3 * np.median(fits.steps)
    assert_rows(fits, lambda i: jc.fit(decay, X, ys[i], START))
    with pytest.warns(jc.ConvergenceWarning, match=r"1 of 37 fits .*1 max steps"):
        cut = jc.fit_many(decay, X, ys, START, max_steps=int(fits.steps[4]) - 5)
    assert np.flatnonzero(~cut.converged).tolist() == [4]


def test_rows_may_have_their_own_gaps():
    gaps = np.random.default_rng(1).random(YS.shape) < 0.2
    gaps[6, 2:] = True
    gappy, wild = np.where(gaps, np.nan, YS), np.ma.array(np.where(gaps, 1e6, YS), mask=gaps)
    for ys, options in ((gappy, {"nan_policy": "omit"}), (wild, {}), (list(wild), {})):
        with pytest.warns(jc.ConvergenceWarning, match="1 too few points"):
            fits = jc.fit_many(decay, X, ys, START, **options)
        assert_rows(fits, lambda i: jc.fit(decay, X, wild[i], START), range(6))
    assert (wild.data[gaps] == 1e6).all()


def test_a_gap_in_shared_inputs_is_refused_or_omitted_with_its_sigma():
    x, sigma = changed(X, 3, np.nan), changed(SIGMAS[0], 3, np.nan)
    with pytest.raises(ValueError, match=r"x is not finite at position 3.*nan_policy"):
        jc.fit_many(decay, x, YS, START)
    fits = jc.fit_many(decay, x, YS, START, sigma=sigma, nan_policy="omit")
    assert_rows(fits, lambda i: jc.fit(decay, x, YS[i], START, sigma=sigma, nan_policy="omit"))


def test_each_fit_may_have_its_own_inputs_start_and_noise():
    xs = np.ma.array(changed(XS, (1, 4), np.nan))
    xs[3, 9] = np.ma.masked
    sigmas = changed(SIGMAS, (2, 0), -1)
    with pytest.warns(jc.ConvergenceWarning, match="2 of 37"):
        fits = jc.fit_many(decay, xs, YS, TRUTH, sigma=sigmas, per_fit=("x", "start", "sigma"))
    assert np.flatnonzero(~fits.converged).tolist() == [1, 2]

    def single(i):
        return jc.fit(decay, xs[i], YS[i], TRUTH[i], sigma=sigmas[i])

    assert_rows(fits, single, range(3, COUNT))


def test_a_memory_mapped_array_is_read_and_left_as_it_is(tmp_path):
    np.save(tmp_path / "ys.npy", YS.astype(np.float32))
    ys = np.load(tmp_path / "ys.npy", mmap_mode="r")
    assert_rows(jc.fit_many(decay, X, ys, START), lambda i: jc.fit(decay, X, ys[i], START))


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": {"k": (0.8, 2)}, "fixed": ["c"], "starts": 3},
        {"loss": "huber"},
        {"weights": lambda f: 1 / f, "noise_groups": np.arange(25) % 2},
        pytest.param({"left_censored": X[-4] < X}, marks=pytest.mark.slow),
        pytest.param({"correlation": "ar1"}, marks=pytest.mark.slow),
    ],
    ids=["constraints", "robust", "estimated noise", "censored", "autoregressive"],
)
def test_the_options_of_fit_apply_to_each_row(options):
    with layout.using(dataclasses.replace(layout.ACCELERATOR, least_work=0)):  # so, as lanes
        fits = jc.fit_many(decay, X, YS, (1, 1, 0.5), **options)
    assert_rows(fits, lambda i: jc.fit(decay, X, YS[i], (1, 1, 0.5), **options))


@pytest.mark.parametrize(
    "options",
    [{}, {"loss": "huber"}, {"noise_groups": np.arange(25) % 3}],
    ids=["plain", "robust", "small groups"],
)
def test_intervals_cover_the_truth(options):
    random, truth = np.random.default_rng(2), np.array([2.5, 1.3, 0.5])
    covered = []
    for _ in range(80):  # batches of the usual size, which are compiled already
        ys = numpy_decay(X, *truth) + 0.02 * random.normal(size=YS.shape)
        low, high = jc.fit_many(decay, X, ys, START, **options).interval()
        covered.extend((low < truth) & (truth < high))
    # Sampling gives ±1.2% at three standard errors, and the formulas are only asymptotic.
    assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.025)


def test_a_robust_scale_that_overshoots_still_settles():
    # Taken as they come, the scales of about three in 10,000 such fits swing for ever.
    noise = np.random.default_rng(0).standard_t(4, size=(30_000, 25))
    ys = numpy_decay(X, 2.5, 1.3, 0.5) + 0.02 * noise
    with optimiser(on=True):
        assert jc.fit_many(decay, X, ys, START, loss="cauchy", progress=False).converged.all()


def test_complex_rows_and_zero_times_infinity_fit_as_they_do_alone():
    def model(x, a, k):
        return jnp.sqrt(a * x) + 1j * k

    ys = np.sqrt(TRUTH[:3, :1] * X) + 1j * YS[:3]
    fits = jc.fit_many(model, X, ys, (1, 1))
    assert_allclose(fits.theta, np.column_stack([TRUTH[:3, 0], YS[:3].mean(axis=1)]), rtol=1e-9)
    assert_allclose(fits.stderr[:, 1], fits.sigma / 5, rtol=1e-7)
    assert fits.dof.tolist() == [48] * 3


def test_a_black_box_fits_each_row():
    fits = jc.fit_many(jc.black_box(numpy_decay), X, YS[:3], START)
    for i in range(3):
        assert_same(fits[i], jc.fit(decay, X, YS[i], START), 1e-5)


def test_a_batch_says_so_if_its_device_array_was_freed(tmp_path):
    ys = jnp.array(YS)
    fits = jc.fit_many(decay, X, ys, START)
    ys.delete()
    assert_allclose(copy.deepcopy(fits._solution).theta, fits.theta)
    for use in (lambda: fits[0], lambda: fits.save(tmp_path / "fits.jaxcal")):
        with pytest.raises(ValueError, match="deleted or donated"):
            use()


def test_a_member_notices_that_its_data_have_changed():
    ys = YS.copy()
    fits = jc.fit_many(decay, X, ys, START)
    ys[0] = Y
    with pytest.raises(ValueError, match="has changed"):
        fits[0]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"ys": Y}, ValueError, "one data set in each row"),
        ({"ys": YS.T}, ValueError, "shape"),
        ({"per_fit": "x"}, ValueError, "37 fits on its first axis"),
        ({"per_fit": "sigma"}, ValueError, "per_fit names 'sigma'"),
        ({"per_fit": "bounds"}, ValueError, "per_fit names 'bounds'"),
        ({"sigmas": 1}, TypeError, "no option 'sigmas'"),
    ],
)
def test_bad_arguments_are_explained(change, error, message):
    with pytest.raises(error, match=message):
        jc.fit_many(**{"model": decay, "x": X, "ys": YS, "start": START, **change})
