"""The forms that data come in, their gaps, and data that cannot be used."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.core.observations import filled
from jaxcal.fitting import build as fitting
from jaxcal.fitting import read_family
from tests.base_fit import (
    DESIGN,
    START,
    THETA,
    X,
    Y,
    assert_base,
    assert_optimal,
    assert_same,
    changed,
    decay,
)

KEPT = np.arange(25) != 7


def by_column(x, a, k, c):
    return decay(x["t"], a, k, c)


@pytest.mark.parametrize("convert", [list, tuple, pd.Series, np.ma.asarray, np.ndarray.tolist])
def test_any_sequence_of_numbers_serves_as_data(convert):
    assert_base(jc.fit(decay, convert(X), convert(Y), START))


def test_a_data_frame_is_read_by_column_and_its_other_columns_are_ignored():
    frame = pd.DataFrame({"t": X, "y": Y, "note": "text", "other": changed(X, 3, np.nan)})
    assert_base(jc.fit(jax.jit(by_column), frame, frame["y"], START))


def test_a_column_is_never_broadcast_against_a_row():
    fit = jc.fit(decay, X, Y[:, None], START)
    assert_base(fit)
    assert fit.residuals.shape == fit.fitted.shape == (25, 1)
    with pytest.raises(ValueError, match=r"shape \(25, 25\), but y has shape \(25,\)"):
        jc.fit(lambda x, k: k * x[:, None] + x, X, Y, 1)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["x", "y"])
def test_a_missing_value_is_located_or_omitted_on_request(name, bad):
    data = {"x": X, "y": Y}
    data[name] = changed(data[name], 7, bad)
    with pytest.raises(ValueError, match=f"{name} is not finite at position 7.*nan_policy"):
        jc.fit(decay, **data, start=START)
    fit = jc.fit(decay, **data, start=START, nan_policy="omit")
    assert_optimal(fit, KEPT)
    assert (np.isfinite(fit.residuals) == KEPT).all()
    assert fit.leverage[7] == 0


@pytest.mark.parametrize("row", range(4))
def test_an_omitted_row_has_no_leverage_wherever_it_stands(row):
    fit = jc.fit(decay, X, changed(Y, row, np.nan), START, nan_policy="omit")
    assert np.flatnonzero(fit.leverage == 0).tolist() == [row]
    assert fit.leverage.sum() == pytest.approx(3)


def test_an_omitted_row_takes_its_sigma_with_it():
    sigma = changed(0.01 + 0.01 * X, 7, np.nan)
    fit = jc.fit(decay, X, changed(Y, 7, np.nan), START, sigma=sigma, nan_policy="omit")
    assert_same(fit, jc.fit(decay, X[KEPT], Y[KEPT], START, sigma=sigma[KEPT]))


@pytest.mark.parametrize("name", ["x", "y"])
def test_a_masked_value_is_left_out(name):
    data = {"x": X, "y": Y}
    data[name] = np.ma.array(changed(data[name], 7, 1e6), mask=~KEPT)
    assert_optimal(jc.fit(decay, **data, start=START), KEPT)


def test_masks_survive_in_a_list_of_arrays():
    wild = np.ma.array(changed(Y, 7, 1e6), mask=~KEPT)
    assert_optimal(jc.fit(decay, [X], [wild], START), KEPT)
    wild = np.ma.array(changed(X, 7, 1e6), mask=~KEPT)
    assert_optimal(jc.fit(decay, [wild], [Y], START), KEPT)


def test_pandas_missing_values_count_as_missing():
    y = pd.Series(Y, dtype="Float64").mask(~KEPT)
    assert_optimal(jc.fit(decay, X, y, START, nan_policy="omit"), KEPT)


def test_filling_gaps_keeps_times_in_order():
    times = np.array([np.nan, 1, 2, np.nan, 4, np.nan])
    assert filled(times, np.isnan(times)).tolist() == [1, 1, 2, 2, 4, 4]


def test_several_outputs_lose_single_elements_for_y_and_whole_rows_for_x():
    def both(x, p):
        return jnp.stack([p[0] + p[1] * x, p[1] * x**2], axis=1)

    y = np.column_stack([Y, Y[::-1]])
    fit = jc.fit(both, changed(X, 2, np.nan), changed(y, (5, 1), np.nan), (0, 0), nan_policy="omit")
    kept = np.isin(np.arange(50), [4, 5, 11], invert=True)
    design = np.stack([DESIGN[:, :2], np.column_stack([0 * X, X**2])], axis=1).reshape(50, 2)
    assert_same(fit, jc.fit_linear(design[kept], y.ravel()[kept]))
    assert (np.isfinite(fit.residuals) == kept.reshape(25, 2)).all()


@pytest.mark.parametrize("index", [np.arange(25)[::-1], np.arange(25) + 1])
def test_pandas_rows_that_do_not_match_are_refused(index):
    x, y = pd.Series(X), pd.Series(Y, index)
    for call in (
        lambda: jc.fit(decay, x, y, START),
        lambda: jc.fit(by_column, {"t": x}, y, START),
        lambda: jc.fit(decay, X, y, START, sigma=x + 1),
        lambda: jc.fit_linear(pd.DataFrame(DESIGN), y),
        lambda: jc.solver(decay, START)(x, y),
    ):
        with pytest.raises(ValueError, match="indexes"):
            call()


def test_pandas_labels_in_another_order_are_refused_wherever_they_stand():
    x = pd.Series(X)
    with pytest.raises(ValueError, match="different orders"):
        jc.fit(by_column, {"t": x, "u": x[::-1]}, Y, START)
    with pytest.raises(ValueError, match="different order"):
        jc.fit_many(decay, x[::-1], pd.DataFrame([Y, Y]), START)
    with pytest.raises(ValueError, match="different order"):
        y = pd.DataFrame({"u": Y, "v": Y})
        jc.fit(lambda x, k: k, X, y, 1, sigma=pd.Series({"v": 1.0, "u": 2.0}))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"y": Y[:-1]}, ValueError, r"\(25,\), but y has shape \(24,\)"),
        ({"x": [], "y": []}, ValueError, "0 usable"),
        ({"y": ["a"] * 25}, TypeError, "y must be .* numbers"),
        ({"y": [[1, 2], [3]]}, TypeError, "y must be a rectangular"),
        ({"y": None}, TypeError, "y must be"),
        ({"x": np.arange(25).astype("datetime64[D]")}, TypeError, "subtract an origin"),
        ({"x": X * np.nan, "nan_policy": "omit"}, ValueError, "x has no finite value"),
        ({"x": X * 1j}, TypeError, "complex, but y is real"),
        ({"model": "decay"}, TypeError, "must be a function"),
        ({"model": lambda x, p: None}, TypeError, "must return an array"),
        ({"start": (1, np.nan, 0)}, ValueError, "not finite for k"),
        ({"start": (1, 1)}, ValueError, r"3 parameters \(a, k, c\), but start has 2"),
        ({"start": {"a": 1, "k": 1, "q": 0}}, ValueError, "keys a, k, q"),
        ({"start": {}}, ValueError, "0 parameters"),
        ({"start": np.ones(5001)}, ValueError, "5,000"),
        ({"loss": "l1"}, ValueError, "loss must be one of"),
        ({"nan_policy": "drop"}, ValueError, "nan_policy must be one of"),
        ({"dtype": "float16"}, ValueError, "dtype must be one of"),
        ({"max_steps": 0}, ValueError, "max_steps"),
        ({"seed": -1}, ValueError, "seed"),
    ],
)
def test_bad_arguments_are_explained(change, error, message):
    with pytest.raises(error, match=message):
        jc.fit(**{"model": decay, "x": X, "y": Y, "start": START, **change})


def test_fit_under_jit_points_to_solver():
    with pytest.raises(TypeError, match=r"jc\.solver"):
        jax.jit(lambda y: jc.fit(decay, X, y, START).theta)(Y)


@pytest.mark.parametrize(
    ("module", "limit", "options"),
    [
        (fitting, "MAX_JACOBIAN", {}),
        (read_family, "MAX_COVARIANCE", {"sigma": np.eye(25)}),
        (read_family, "MAX_GROUPS", {"noise_groups": np.arange(25) % 12}),
    ],
)
def test_problems_beyond_the_size_limits_are_refused(monkeypatch, module, limit, options):
    monkeypatch.setattr(module, limit, 10)
    with pytest.raises(ValueError, match=r"limit.* 10"):
        jc.fit(decay, X, Y, START, **options)


def test_many_points_fit_as_few_do():
    fit = jc.fit(decay, np.tile(X, 8000), np.tile(Y, 8000), START)
    assert_allclose(fit.theta, THETA, rtol=1e-9)
    assert fit.dof == 200_000 - 3
