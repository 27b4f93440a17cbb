"""The structure and names of parameters, and the signatures of models."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.core.bounds import constrain
from jaxcal.core.parameters import read_start, read_traced
from jaxcal.inference.targets import as_model
from jaxcal.runtime.binding import bind
from tests.base_fit import START, STDERR, THETA, X, Y, assert_base, assert_same, decay, wiggle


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


def with_defaults(x, a, k=1.0, c=0.0):
    return decay(x, a, k, c)


def test_defaults_are_fitted_where_start_has_values_for_them_as_in_curve_fit():
    fit = jc.fit(with_defaults, X, Y, START)
    assert fit.names == ("a", "k", "c")
    assert_base(fit)
    held = constrain(*read_start(START, with_defaults), {"k": (0, None)}, ["c"])[0]
    assert (held.names, held.free) == (("a", "k", "c"), (0, 1))


def unpacking(x, b, c=1.0):
    a, k = b
    return c * a * x**k


PAIRS = np.column_stack([X, X**2])


@pytest.mark.parametrize("wrap", [lambda model: model, jc.black_box])
@pytest.mark.parametrize(
    ("model", "x", "shape", "call"),
    [
        (lambda x, a, k=1.0: a * x**k, X, (25,), "positions"),
        (lambda x, p, k=1.0: p * x**k, X, (25,), "positions"),
        (lambda x, a, k=1.0: a * x**k, X[:2], (2,), "positions"),
        (lambda x, a, k=1.0: a * x**k, PAIRS, (25, 2), "positions"),
        (lambda x, a, k=1.0: a * x**k, X[:, None], (25,), "positions"),
        (lambda x, b, c=1.0: b * x[:, None], X, (25, 2), "theta"),
        (lambda x, b, c=1.0: c * b[0] * x ** b[1], X, (25,), "theta"),
        (unpacking, X, (25,), "theta"),
        (lambda x, b, c=1.0: c * x @ b, PAIRS, (25,), "theta"),
        (lambda x, b, c=1.0: c * (b * x).sum(axis=-1), PAIRS, (25,), "theta"),
        (lambda x, theta, c=1.0: c * theta * x, PAIRS, (25, 2), "theta"),
    ],
)
def test_a_model_that_uses_its_first_parameter_as_a_vector_gets_one(model, x, shape, call, wrap):
    model = wrap(model)
    parameters, vector = read_start([1, 1], model)
    assert bind(model, parameters, x, vector, "float64", wanted=shape).parameters.call == call


def test_a_tuple_of_inputs_may_be_used_as_one_array_as_in_curve_fit():
    def model(x, a, b):
        return a * x[0, :] + b * x.T[:, 1]

    line = jc.fit_linear(PAIRS, Y)
    fit = jc.fit(model, (X, X**2), Y, [1, 1])
    assert_same(fit, line)
    assert_allclose(fit.predict((X, X**2)).value, line.fitted)


@pytest.mark.parametrize(
    "g",
    [
        lambda a, k: a / k,
        lambda k, a: a / k,
        lambda top, bottom, rest: top / bottom,
        lambda a, *, k=7: a / k,
        lambda p, scale=1: scale * p[0] / p[1],
        lambda a: a[0] / a[1],
    ],
)
def test_a_derived_quantity_may_take_the_parameters_by_name(g):
    assert as_model(g, read_start(START, decay)[0])(None, jnp.array([6.0, 2, 1])) == 3


def test_a_derived_quantity_of_named_parameters_has_the_delta_methods_error():
    fit = jc.fit(decay, X, Y, START)
    lifetime = fit.derive(lambda k: 1 / k)
    assert_allclose(
        [lifetime.value, lifetime.stderr], [1 / THETA[1], STDERR[1] / THETA[1] ** 2], 1e-7
    )
    with pytest.raises(ValueError, match="takes a, q, but the parameters are a, k, c"):
        fit.derive(lambda a, q: a / q)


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


def test_fields_named_as_in_other_libraries_are_plain_parameters():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Stock:
        units: float
        vary: float

    parameters, vector = read_start(Stock(2.0, 3.0), None)
    assert parameters.names == ("units", "vary")
    assert vector.tolist() == [2, 3]
