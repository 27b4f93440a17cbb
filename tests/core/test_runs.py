"""A costly black box: few runs, none twice, and several at once."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.contrasts import Exceedance, Quantile
from jaxcal.core import runs
from jaxcal.core.parameters import read_start
from tests.simulation.base import Y

M = 300


class Program:
    """A nearly linear simulator that lists its runs, and reads a value that cannot be watched."""

    def __init__(self):
        self.points = []
        self.gain = 1.0
        self.hidden = threading.Event()

    def __call__(self, x, theta):
        self.points.append((float(x), *theta))
        y = theta[0] + theta[1] * x
        return self.gain * y + 0.05 * np.sin(y) + self.hidden.is_set()


@pytest.fixture(scope="module")
def calibrated():
    program = Program()
    cal = jc.calibrate(jc.black_box(program), Y, [0, 1], inputs=stats.norm(), m=M)
    return cal, program, list(program.points)


def test_a_calibration_takes_few_runs_and_none_twice(calibrated):
    cal, _, points = calibrated
    assert len(set(points)) == len(points) <= 16 * M
    assert (abs(cal.theta - [1, 2]) < 3 * cal.stderr).all()


def test_predictions_at_the_same_draws_take_no_runs(calibrated):
    cal, program, _ = calibrated
    program.points.clear()
    tail = cal.predict(Exceedance([3.0, 13.0]))
    assert tail.value[1] == 0 < tail.high[1]
    assert_allclose(cal.density(1.0), stats.norm(1, 2).pdf(1), rtol=0.25)
    with pytest.raises(ValueError, match="only on request: pass m="):
        cal.predict(Quantile(1e-6))
    assert not program.points


def test_a_change_is_noticed(calibrated):
    cal, program, _ = calibrated
    program.gain = 2.0
    with pytest.raises(ValueError, match="no longer gives"):
        cal.density(1.0)
    program.gain = 1.0
    program.hidden.set()
    with pytest.raises(ValueError, match="no longer gives"):
        cal.simulate(3)
    program.hidden.clear()
    assert cal.simulate(3).shape == (3,)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=20), max_size=12))
def test_each_draw_is_computed_once_in_any_blocks(blocks):
    memory, computed = runs.Runs(), []
    for block in map(np.array, blocks):

        def squares(positions, block=block):
            computed.extend(block[positions])
            return block[positions] ** 2

        assert_array_equal(memory.recall("point", runs.draw_keys(block), squares), block**2)
    assert len(set(computed)) == len(computed)


def test_the_memory_keeps_the_last_points_within_its_limit(monkeypatch):
    monkeypatch.setattr(runs, "MOST_BYTES", 10_000)
    memory, keys = runs.Runs(), runs.draw_keys(np.arange(100.0))
    for point in range(50):
        memory.recall(point, keys, lambda positions: positions)
    assert 0 < memory.size <= 10_000
    assert memory.known(0, keys) is None
    assert_array_equal(memory.known(49, keys), np.arange(100))


@pytest.mark.parametrize("vectorized", [False, True])
def test_workers_share_the_draws(vectorized):
    meeting = threading.Barrier(4, timeout=60)

    def waits(x, k):
        meeting.wait()
        return k * x

    box, x = jc.black_box(waits, vectorized, workers=4), np.arange(8.0)
    parameters, start = read_start(2.0, box)
    assert_array_equal(box.calls(parameters, draws=True).output(x, start), 2 * x)


def test_workers_share_a_fits_parameters_and_pass_on_its_error():
    t = np.linspace(0, 1, 9)
    meeting, start, refuses = threading.Barrier(2, timeout=60), np.array([0.37, 1.13]), False

    def line(t, p):
        if np.sum(p != start) == 1:  # the first differences
            if refuses:
                raise OSError("no licence")
            meeting.wait()
        return p[0] + p[1] * t

    box, y = jc.black_box(line, workers=2), np.sin(2 * t)
    assert_allclose(jc.fit(box, t, y, start).theta, np.polyfit(t, y, 1)[::-1], rtol=1e-6)
    refuses = True
    with pytest.raises(OSError, match="no licence"):
        jc.fit(box, t, y, start)


@pytest.mark.parametrize("workers", [0, 2.5, "all"])
def test_a_bad_number_of_workers_is_refused(workers):
    with pytest.raises((TypeError, ValueError), match="workers"):
        jc.black_box(np.exp, workers=workers)
