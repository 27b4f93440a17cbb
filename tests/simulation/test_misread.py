"""Input that a calibration, a study or the pure functions must not misread."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Mean, Regression

DRAWS = stats.norm.ppf((np.arange(200) + 0.5) / 200)
SUBJECT = np.arange(12) % 3
Y = 1.0 + SUBJECT + np.linspace(-0.1, 0.1, 12)
START = [1.0, 1.0, 1.0]


def level(i, v):
    return v[i.astype(int)]


def noisy_level(x, v):
    return level(x["subject"], v) + x["noise"]


def sampler(key, size):
    return jax.random.randint(key, (size,), 1, 4)


def test_a_calibration_is_refused_while_its_closure_differs():
    spread = 1.0
    result = jc.calibrate(lambda x, mean: mean + spread * x, Y, 1.0, inputs=DRAWS, contrast=Mean())
    spread = 2.0  # which leaves the mean, and so the objective, as it was
    for use in (
        lambda: result.simulate(5),
        lambda: result.density([1.0]),
        lambda: result.predict(jc.contrasts.Exceedance(3)),
        result.risk,
    ):
        with pytest.raises(ValueError, match="no longer gives"):
            use()


@pytest.mark.parametrize(
    "call",
    [
        lambda: jc.calibrate(level, Y, START, inputs=stats.randint(1, 4)),
        lambda: jc.calibrate(level, Y, START, inputs=sampler),
        lambda: jc.calibrate(level, Y, START, contrast=Regression(SUBJECT + 1)),
        lambda: jc.calibrate(
            noisy_level, Y, START, inputs={"noise": DRAWS}, conditions={"subject": SUBJECT + 1}
        ),
        lambda: jc.study_calibration(level, START, n=12, inputs=sampler, replications=2),
        lambda: jc.study_fit(level, SUBJECT + 1, START, noise=1, replications=2),
        lambda: jc.study_fit(
            level,
            None,
            START,
            generate=lambda key: (sampler(key, 12), Y + jax.random.normal(key, (12,))),
            replications=2,
        ),
        lambda: jc.solver(level, START)(SUBJECT + 1, Y),
        lambda: jc.objective(level, Y, contrast=Regression(SUBJECT + 1))(jnp.ones(3)),
    ],
)
def test_every_entry_point_names_an_index_out_of_range(call):
    with pytest.raises(ValueError, match="index 3, which is out of range"):
        call()


def test_under_a_trace_an_index_out_of_range_gives_nan():
    def risk(subjects):
        return jc.objective(level, Y, inputs=subjects, contrast=Mean())(jnp.arange(3.0))

    assert np.isnan(jax.jit(lambda: risk(SUBJECT + 1))())


def test_ready_draws_that_do_not_line_up_are_refused():
    inputs = {"subject": pd.Series(SUBJECT), "noise": pd.Series(Y)[::-1]}
    with pytest.raises(ValueError, match="different orders"):
        jc.calibrate(noisy_level, Y, START, inputs=inputs)


def test_a_loaded_fit_still_matches_columns_by_name(tmp_path):
    design = pl.DataFrame({"one": np.ones(12), "subject": SUBJECT})
    fit = jc.fit_linear(design, Y, names=["level", "slope"])
    fit.save(tmp_path / "fit")
    assert_allclose(jc.load(tmp_path / "fit").predict(design[:, ::-1]).value, fit.fitted)
