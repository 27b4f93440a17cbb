"""Frames, labelled arrays, quantities and other libraries' parameters: read rightly, or refused."""

import lmfit
import numpy as np
import pandas as pd
import pint
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import jaxcal as jc
from jaxcal.core.arrays import as_array, as_tree
from jaxcal.core.parameters import read_start, read_traced
from tests.base_fit import START, X, Y, assert_base, decay

FRAMES = [pd.DataFrame, pl.DataFrame, pa.table]
COLUMNS = {"one": np.ones(25), "t": X}
UNITS = pint.UnitRegistry()


def by_column(x, a, k, c):
    return decay(x["t"], a, k, c)


def along_t(values, **attrs):
    return xr.DataArray(values, coords={"t": X}, attrs=attrs)


def records(columns):
    return pd.DataFrame(columns).to_records(index=False)


def dataset(columns):
    return xr.Dataset({name: ("row", values) for name, values in columns.items()})


@pytest.mark.parametrize("table", [*FRAMES, pa.record_batch, records, dataset])
def test_any_table_is_read_by_column(table):
    data = table({"note": ["text"] * 25, "y": Y, "t": X})
    assert_base(jc.fit(by_column, data, data["y"], START))
    with pytest.raises(ValueError, match=r"looks up 'note', but x has only 'y', 't'.*text"):
        jc.fit(lambda x, k: k * x["note"], data, Y, 1)


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_keeps_its_truth_values_and_its_nulls_are_missing(frame):
    read = as_tree(frame({"on": [True, False], "n": [1, None], "units": [1.5, 2.5]}), "x")
    assert read["on"].dtype == bool
    assert_array_equal(read["n"], [1, np.nan])
    assert_array_equal(as_array(frame({"u": [1, None], "v": [3.0, 4]}), "y"), [[1, 3], [np.nan, 4]])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            pl.DataFrame({"day": np.arange(2).astype("datetime64[D]"), "v": [1.0, 2]}),
            "column 'day'",
        ),
        (pl.LazyFrame({"v": [1.0, 2]}), "collect"),
        (pl.Series(["a", "b"]), "holds text"),
        (pd.Series(["a", "b"]), "holds text"),
        ([np.timedelta64(1, "s"), 1.5], "durations"),
        (dataset(COLUMNS), "Dataset"),
        (records(COLUMNS), "named columns"),
    ],
)
def test_a_column_that_is_not_numbers_is_never_converted(value, message):
    with pytest.raises(TypeError, match=message):
        as_array(value, "y")


@pytest.mark.parametrize("frame", FRAMES)
def test_frames_are_stacked_only_if_their_columns_agree(frame):
    first, second = frame({"u": X, "v": Y}), frame({"v": Y, "u": X})
    assert_array_equal(as_tree([first, first], "x"), [np.column_stack([X, Y])] * 2)
    assert_array_equal(as_tree((first, second), "x")[1]["u"], X)
    with pytest.raises(ValueError, match="different orders"):
        as_tree([first, second], "x")


def test_masks_survive_at_any_depth_of_lists():
    row = np.ma.array([1.0, 2.0], mask=[False, True])
    assert_array_equal(as_array([[[3, 4], row]], "y"), [[[3, 4], [1, np.nan]]])


def matrix(columns):
    return xr.DataArray(pd.DataFrame(columns), dims=["row", "term"])


@pytest.mark.parametrize("names", [None, ["level", "slope"]])
@pytest.mark.parametrize("frame", [*FRAMES, matrix])
def test_a_prediction_matches_the_columns_of_a_design_by_name(frame, names):
    fit = jc.fit_linear(frame(COLUMNS), Y, names=names)
    assert fit.names == tuple(names or COLUMNS)
    line = np.polyval(np.polyfit(X, Y, 1), X)
    assert_allclose(fit.predict(frame({"t": X, "other": Y, "one": np.ones(25)})).value, line)
    assert_allclose(fit.predict(pd.Series({"t": X[3], "one": 1})).value, line[3])
    with pytest.raises(ValueError, match="lacks the columns one"):
        fit.predict(frame({"t": X, "other": Y}))


def test_labelled_arrays_that_agree_are_fitted():
    y = along_t(Y, units="V")
    assert_base(jc.fit(decay, y.t, y, START))
    assert_base(jc.fit(by_column, y.to_dataset(name="y"), y, START))


SQUARE = xr.DataArray(np.tile(Y, (25, 1)), coords={"run": np.arange(25), "t": X})
REVERSED = along_t(1 + X)[::-1]
UNINDEXED = xr.DataArray(Y, dims="row", coords={"t": ("row", X)})


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (REVERSED, along_t(Y), {}, "different orders"),
        ({"t": REVERSED}, along_t(Y), {}, "different orders"),
        (REVERSED.to_dataset(name="u"), along_t(Y), {}, "different orders"),
        (REVERSED.rename(t="time"), along_t(Y), {}, "different orders"),
        (REVERSED.to_series(), along_t(Y), {}, "different orders"),
        (UNINDEXED.t[::-1], UNINDEXED, {}, "different orders"),
        (X, along_t(Y), {"sigma": REVERSED}, "different orders"),
        (X, along_t(Y), {"weights": REVERSED}, "different orders"),
        (X, along_t(Y), {"noise_groups": REVERSED > 3}, "different orders"),
        (REVERSED, SQUARE, {}, "coordinates 't'"),
        (SQUARE.T, SQUARE, {}, "dimensions"),
        (X, SQUARE, {"sigma": SQUARE.T}, "dimensions"),
        (X, SQUARE, {"sigma": SQUARE.run + 1}, "earlier axis"),
        (X, SQUARE.to_pandas(), {"sigma": SQUARE.run.to_series() + 1}, "earlier axis"),
        (X, Y, {"sigma": pd.DataFrame(np.eye(25)).iloc[:, ::-1]}, "rows and its columns"),
        (X, pl.DataFrame({"u": Y, "v": Y}), {"sigma": pl.DataFrame({"v": Y, "u": Y})}, "order"),
        (X, along_t(Y, units="V"), {"sigma": along_t(Y, units="mV")}, "'V' and sigma is in 'mV'"),
    ],
)
def test_labels_that_disagree_are_refused(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(decay, x, y, START, **options)


@pytest.mark.parametrize(
    ("x", "ys", "options", "message"),
    [
        (REVERSED, SQUARE, {}, "coordinates 't'"),
        (REVERSED, [along_t(Y)] * 2, {}, "different orders"),
        (REVERSED.to_series(), SQUARE, {}, "different order"),
        (SQUARE.t, SQUARE.T, {}, "counts the fits"),
        (X, SQUARE, {"sigma": SQUARE.run + 1}, "per_fit"),
        (X, SQUARE, {"sigma": SQUARE.t + 1, "per_fit": "sigma"}, "first dimension"),
        (SQUARE[::-1], SQUARE, {"per_fit": "x"}, "coordinates 'run'"),
        ([REVERSED] * 2, [along_t(Y)] * 2, {"per_fit": "x"}, "different orders"),
        (
            X,
            SQUARE.to_pandas(),
            {"start": {"k": pd.Series(X)[::-1]}, "per_fit": "start"},
            "indexes",
        ),
    ],
)
def test_labels_that_disagree_are_refused_in_a_batch(x, ys, options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit_many(decay, x, ys, **{"start": START, **options})


def test_a_prediction_refuses_inputs_that_are_labelled_unlike_the_fits():
    x = xr.DataArray([X, X**2], coords={"term": ["t", "u"], "t": X}, attrs={"units": "s"})
    fit = jc.fit(lambda x, k: k * x[0], x, Y, 1)
    assert_allclose(fit.predict(x).value, fit.fitted)
    for other, message in [
        (x[::-1], "order"),
        (x.T, "dimensions"),
        (x.assign_attrs(units="ms"), "ms"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.predict(other)


@pytest.mark.parametrize(
    "start",
    [
        pd.Series({"k": 2.0, "a": 1.0}),
        xr.DataArray([2.0, 1.0], coords={"param": ["k", "a"]}),
        pl.DataFrame({"k": [2.0], "a": [1.0]}),
        lmfit.create_params(k=2.0, a=1.0),
    ],
)
def test_a_labelled_start_goes_by_name(start):
    parameters, vector = read_start(start, lambda x, a, k: None)
    assert parameters.apply(lambda x, a, k: 10 * a + k, None, vector) == 12


def test_a_labelled_theta_goes_by_name_under_a_trace():
    parameters, vector = read_traced(pd.Series({"k": 2.0, "a": 1.0}), lambda x, a, k: None, "theta")
    assert parameters.apply(lambda x, a, k: 10 * a + k, None, vector) == 12


VOLTS = Y * UNITS.V


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("y", lambda: jc.fit(decay, X, VOLTS, START, sigma=20 * UNITS.mV)),
        ("y", lambda: jc.fit(decay, X, list(VOLTS), START)),
        ("y", lambda: jc.fit(decay, X, xr.DataArray(VOLTS), START)),
        ("sigma", lambda: jc.fit(decay, X, Y, START, sigma=2 * UNITS.percent)),
        ("x", lambda: jc.fit(decay, (X, X * UNITS.s), Y, START)),
        ("start", lambda: jc.fit(decay, X, Y, [1, 1 / UNITS.ms, 0])),
        ("bounds", lambda: jc.fit(decay, X, Y, START, bounds={"k": (0, 5 / UNITS.ms)})),
        ("bounds", lambda: jc.fit(decay, X, Y, START, bounds=(0 * UNITS.V, 5 * UNITS.V))),
        ("X", lambda: jc.fit_linear(X * UNITS.s, Y)),
        ("x", lambda: jc.fit_linear(X, Y).predict(X * UNITS.ms)),
        ("ys", lambda: jc.fit_many(decay, X, [VOLTS, VOLTS], START)),
        ("y", lambda: jc.solver(decay, START)(X, VOLTS)),
        ("y", lambda: jc.calibrate(lambda x, k: k * x, VOLTS, 1, inputs=stats.norm())),
        ("inputs", lambda: jc.calibrate(lambda x, k: k * x, Y, 1, inputs=VOLTS)),
        ("noise", lambda: jc.study_fit(decay, X, START, noise=20 * UNITS.mV, replications=2)),
    ],
)
def test_a_quantity_is_refused_with_the_remedy(name, call):
    with pytest.raises(TypeError, match=rf"^{name}\S* has the unit .*m_as"):
        call()


@pytest.mark.filterwarnings("ignore::pint.UnitStrippedWarning")
def test_a_quantity_without_a_unit_is_its_number():
    assert_array_equal(as_array(VOLTS / (1 * UNITS.V), "y"), Y)


@pytest.mark.parametrize(
    ("constraint", "remedy"),
    [
        ({"vary": False}, r"fixed=\['c'\]"),
        ({"max": 0.4}, "bounds=.*0.4"),
        ({"expr": "a / 5"}, "model"),
    ],
)
def test_the_constraints_of_lmfit_are_never_dropped(constraint, remedy):
    start = lmfit.create_params(a=1, k=1, c={"value": 0, **constraint})
    for call in (
        lambda: jc.fit(decay, X, Y, start),
        lambda: jc.fit(decay, X, Y, list(start.values())),
        lambda: jc.study_fit(decay, X, start, noise=1, start=START, replications=2),
    ):
        with pytest.raises(ValueError, match=f"no other library's constraints.*{remedy}"):
            call()


@pytest.mark.parametrize(
    "bounds",
    [
        optimize.LinearConstraint([[1, 1, 0]], 0, 3),
        optimize.NonlinearConstraint(np.sum, 0, 3),
        [optimize.LinearConstraint(np.eye(3), 0, 3)],
    ],
)
def test_a_general_constraint_is_not_read_as_a_box(bounds):
    with pytest.raises(ValueError, match=r"bounds holds a \w+Constraint"):
        jc.fit(decay, X, Y, START, bounds=bounds)


@pytest.mark.parametrize("name", ["sigma", "weights"])
def test_a_matrix_beyond_the_limit_is_refused_before_it_is_copied(name):
    n = 200_000  # a copy would take 320 GB
    for matrix in (np.broadcast_to(1.0, (n, n)), [np.ones(n)] * n):
        with pytest.raises(ValueError, match=f"{name} is a matrix for 200,000"):
            jc.fit_linear(np.ones(n), np.ones(n), **{name: matrix})
