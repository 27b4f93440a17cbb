import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcal as jc
from tests.base_fit import START, X, Y, decay, numpy_decay
from tests.compiler import compile_quickly

FILES = sorted((Path(__file__).parents[1] / "fixtures" / "format-2").glob("*.jaxcal"))


def sent(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_every_kind_of_result_arrives_whole(path, tmp_path):
    result = jc.load(path)
    result.save(tmp_path / "before")
    for other in (sent(result), copy.deepcopy(result)):
        other.save(tmp_path / "after")
        assert type(other) is type(result) and repr(other) == repr(result)
        assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_a_model_travels_with_its_result_even_as_a_lambda_and_twice():
    class Rates(NamedTuple):
        a: float
        k: float
        c: float

    fit = jc.fit(lambda x, p: decay(x, *p), X, Y, Rates(*START))
    arrived = sent(sent(fit))
    assert arrived.theta == fit.theta and type(arrived.theta) is Rates
    assert_allclose(arrived.predict(X).value, numpy_decay(X, *fit.theta))


def test_a_calibration_travels_with_its_sampler_and_contrast():
    def uniform(key, size):
        return jax.random.uniform(key, (size,))

    mean = jc.contrasts.Moments(lambda y: jnp.array([y]))
    result = jc.calibrate(lambda x, b: b * x, Y, 1.0, inputs=uniform, m=256, contrast=mean)
    assert_array_equal(sent(result).simulate(3), result.simulate(3))


def test_the_numbers_arrive_without_a_model_that_cannot_travel():
    lock = threading.Lock()
    box = jc.black_box(lambda x, *theta: lock and numpy_decay(x, *theta))
    fit = jc.fit(box, X, Y, START)
    arrived = sent(fit)
    assert_array_equal(arrived.cov, fit.cov)
    with pytest.raises(ValueError, match="needs the model"):
        arrived.predict(X)
    assert copy.deepcopy(fit)._function() is box


@jc.black_box
def decorated(x, slope):
    return slope * x


def test_a_black_box_travels():
    assert sent(decorated) is decorated
    assert_array_equal(sent(jc.black_box(numpy_decay))(X, *START), numpy_decay(X, *START))


def test_a_failure_in_a_pool_brings_its_last_point():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), compile_quickly) as pool:
        error = pool.submit(jc.fit, decay, X, Y, START, max_steps=1).exception(timeout=300)
    assert isinstance(error, jc.ConvergenceError) and error.result.steps == 1
    assert_allclose(error.result.predict(X).value, numpy_decay(X, *error.result.theta))
    assert np.isfinite(error.result.rss)
