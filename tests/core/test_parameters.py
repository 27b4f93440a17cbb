"""The structure and names of parameters, and the signatures of models."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.core.parameters import read_start, read_traced
from tests.base_fit import STDERR, THETA, X, Y, assert_same, decay, wiggle


class Pair(NamedTuple):
    slope: float
    offsets: np.ndarray


class Method:
    def __call__(self, x, a, b):
        return a, b


def whole(x, p):
    return p


@pytest.mark.parametrize(
    ("start", "names"),
    [
        (1, ("theta",)),
        ([1, 2], ("theta[0]", "theta[1]")),
        ({"z": 1, "amplitude": [2, 3]}, ("z", "amplitude[0]", "amplitude[1]")),
        ({"run1": {"k": 1}, "m": np.array([[2, 3]])}, ("run1.k", "m[0,0]", "m[0,1]")),
        (Pair(1, np.array([2, 3])), ("slope", "offsets[0]", "offsets[1]")),
        (pd.Series({"b": 1, "a": 2}), ("b", "a")),
        ([1, np.array([2, 3])], ("theta[0]", "theta[1][0]", "theta[1][1]")),
    ],
)
def test_names_are_paths_in_the_users_order(start, names):
    parameters, vector = read_start(start, whole)
    assert parameters.names == names
    assert vector.tolist() == list(range(1, len(names) + 1))


@pytest.mark.parametrize(
    ("model", "start", "names"),
    [
        (lambda x, a, b: (a, b), [1, 2], ("a", "b")),
        (lambda x, a, b: (a, b), {"b": 2, "a": 1}, ("b", "a")),
        (lambda x, a=0, b=0: (a, b), [1, 2], ("a", "b")),
        (lambda x, a, b, c=5: (a, b), [1, 2], ("a", "b")),
        (lambda x, a, *, b: (a, b), {"a": 1, "b": 2}, ("a", "b")),
        (lambda x, *c: c, [1, 2], ("c[0]", "c[1]")),
        (lambda x, p, scale=1: p * scale, [1, 2], ("theta[0]", "theta[1]")),
        (functools.partial(lambda x, a, b, c: (a, b), c=0), [1, 2], ("a", "b")),
        (jax.jit(lambda x, a, b: (a, b)), [1, 2], ("a", "b")),
        (Method(), [1, 2], ("a", "b")),
    ],
)
def test_a_signature_decides_how_the_model_is_called(model, start, names):
    parameters, vector = read_start(start, model)
    assert parameters.names == names
    assert list(parameters.apply(model, None, vector)) == [1, 2]


def test_a_signature_that_can_be_read_two_ways_is_explained_when_it_fails():
    with pytest.raises(TypeError, match="give start as a dict"):
        jc.fit(lambda x, a, b=0: a * x + b, X, Y, [1, 0])


def test_traced_values_keep_the_users_order():
    _, vector = read_traced(
        {"z": jnp.array(1.0), "a": {"y": jnp.array([2.0, 3]), "b": 4}}, whole, ""
    )
    assert vector.tolist() == [1, 2, 3, 4]


def test_results_are_shaped_like_a_nested_start():
    fit = jc.fit(
        lambda x, p: decay(x, p["peak"].slope, p["peak"].offsets[0], p["base"]),
        X,
        Y,
        {"peak": Pair(1, np.ones(1)), "base": 0},
    )
    for tree, wanted in ((fit.theta, THETA), (fit.stderr, STDERR)):
        assert list(tree) == ["peak", "base"]
        assert_allclose([tree["peak"].slope, *tree["peak"].offsets, tree["base"]], wanted, 2e-8)
    assert_allclose(np.sqrt(np.diag(fit.cov)), STDERR, rtol=2e-8)
    assert isinstance(fit.interval()[0]["peak"], Pair)


def test_experiments_of_different_lengths_share_a_slope_and_keep_their_own_offsets():
    def model(runs, slope, offsets):
        return jnp.concatenate([slope * t + offsets[i] for i, t in enumerate(runs)])

    lengths = np.arange(2, 13)
    runs = [np.arange(n) for n in lengths]
    design = np.column_stack([np.concatenate(runs), np.repeat(np.eye(11), lengths, axis=0)])
    y = design @ np.arange(1, 13) + wiggle(len(design))
    fit = jc.fit(model, runs, y, {"slope": 0, "offsets": np.zeros(11)})
    assert_allclose(fit.theta["offsets"], np.linalg.lstsq(design, y)[0][1:], rtol=1e-10)
    assert_allclose(fit.cov, jc.fit_linear(design, y).cov, rtol=1e-9)


def test_a_scalar_output_is_the_mean():
    assert_same(jc.fit(lambda x, mean: mean, None, Y, 0), jc.fit_linear(np.ones(25), Y))
