"""An index out of range is an error wherever it reaches the output, and nowhere else."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.core.parameters import read_start
from jaxcal.runtime.binding import bind
from jaxcal.runtime.indices import check_indices

SUBJECT = np.array([0, 1, 2, 2, 1, 0])
Y = np.array([1.0, 2.0, 3.0, 3.2, 2.2, 1.2])
START = [0.0, 2.0, 1.5]


def level(i, v):
    return v[i.astype(int)]


def checked(indexing):
    """The model, once it has passed on subjects that count from 1."""

    def model(x, v):
        return indexing(x.astype(int), v)

    parameters, vector = read_start(START, model)
    bound = bind(model, parameters, SUBJECT + 1.0, vector, "float64")
    check_indices(bound, SUBJECT + 1.0, vector)
    return bound


def running_sum(count, v):
    return lax.fori_loop(0, count, lambda k, total: total + v[k], 0.0)


REACHING = {
    "constant": lambda i, v: v[3] * i,
    "held": lambda i, v: v[SUBJECT + 1],
    "second axis": lambda i, v: jnp.outer(i, v)[0, i],
    "take": lambda i, v: jnp.take(v, i),
    "window": lambda i, v: lax.dynamic_slice(v, (i[1],), (2,)),
    "jitted": lambda i, v: lax.dynamic_index_in_dim(v, i[2]),
    "scan": lambda i, v: lax.scan(lambda total, k: (total + v[k], total), 0.0, i)[1],
    "while": lambda i, v: jax.vmap(running_sum, (0, None))(i + 1, v),
    "cond": lambda i, v: lax.cond(i[0] > 0, lambda: v[i], lambda: 1.0 * i),
    "sum": lambda i, v: jax.ops.segment_sum(1.0 * i, i, 3) * v,
    "set": lambda i, v: v.at[i].set(1.0),
    "times a start of zero": lambda i, v: v[0] * jnp.arange(3.0)[i],
    "mapped": lambda i, v: jax.vmap(lambda k: lax.dynamic_index_in_dim(v, k))(i),
    "a power of one": lambda i, v: (v[1] / 2) ** jnp.arange(3.0)[i],
    "beside one that is masked": lambda i, v: jnp.where(i < 2, v[2 * i], 0) + v[i],
}


@pytest.mark.parametrize("way", REACHING)
def test_an_index_that_reaches_the_output_is_named(way):
    with pytest.raises(ValueError, match=r"index 3, which is out of range for an axis of 3 "):
        checked(REACHING[way])


@pytest.mark.parametrize(
    "indexing",
    [
        lambda i, v: jnp.where(i < 3, v[i], 0),
        lambda i, v: (i < 3) * v[i],
        lambda i, v: v.at[i].add(jnp.where(i < 3, 1.0, 0)),
        lambda i, v: jax.vmap(running_sum, (0, None))(i, v),
        lambda i, v: jax.ops.segment_sum(1.0 * i, i - 2, 3) * v,
        lambda i, v: lax.fori_loop(0, 3, lambda k, a: a.at[k + 1].set(2 * a[k]), v),
    ],
)
def test_one_that_is_masked_is_allowed(indexing):
    assert checked(indexing).traits.has_lookups


@pytest.mark.parametrize(
    "indexing",
    [
        lambda i, v: v.at[i].get(mode="clip"),
        lambda i, v: v.at[i[2]].get(mode="clip"),
        lambda i, v: jnp.take(v, i, mode="fill", fill_value=0),
        lambda i, v: v.at[i].add(1.0, mode="drop"),
        lambda i, v: jnp.bincount(i, length=3) * v,
        lambda i, v: jnp.interp(i, jnp.arange(3.0), v),
        lambda i, v: v[SUBJECT] + v[-1] + v.at[1].set(0.0).at[1:].add(1.0).sum(),
    ],
)
def test_a_chosen_mode_a_library_or_a_constant_in_range_needs_no_check(indexing):
    assert not checked(indexing).traits.has_lookups


def test_a_fit_and_its_predictions_are_checked_but_not_omitted_rows():
    with pytest.raises(ValueError, match="index 3"):
        jc.fit(level, SUBJECT + 1, Y, START)
    omitted = np.arange(6) == 5
    fit = jc.fit(level, np.where(omitted, -999, SUBJECT), np.ma.array(Y, mask=omitted), START)
    assert_allclose(fit.theta, [1.0, 2.1, 3.1])
    weighted = jc.fit(level, np.where(omitted, 99, SUBJECT), Y, START, weights=1.0 - omitted)
    assert_allclose(weighted.theta, fit.theta)
    with pytest.raises(ValueError, match="index -4"):
        fit.predict(SUBJECT - 4)
    with pytest.raises(ValueError, match="index 3"):
        fit.derive(lambda v: v[3] - v[2])


def test_each_fit_of_a_batch_is_checked():
    with pytest.raises(ValueError, match="index 3,"):
        jc.fit_many(level, SUBJECT + 1, [Y, Y], START)
    with pytest.raises(ValueError, match="index 5 in fit 2"):
        jc.fit_many(level, [SUBJECT, SUBJECT, 5 * SUBJECT], [Y] * 3, START, per_fit="x")
