"""Several threads at once, and Ctrl-C."""

import contextlib
import operator
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcal as jc
from jaxcal.core.parameters import read_start
from jaxcal.runtime import programs
from jaxcal.runtime.binding import bind
from tests.base_fit import X, Y

SLOPE = X @ Y / (X @ X)

pytestmark = pytest.mark.usefixtures("on_cpu")


def test_threads_that_share_a_black_box_get_their_own_results_and_errors():
    meeting = threading.Barrier(4, timeout=60)

    def line(x, slope):
        time.sleep(0.001)
        if x[1] < 0 and abs(slope - 1) > 0.1:  # once the solve has begun
            raise OSError(f"thread {-x[1] / X[1]:.0f}")
        return slope * x

    def work(number):
        meeting.wait()
        if number > 0:
            return [jc.fit(box, number * X, Y, 1.0).theta * number for _ in range(5)]
        for _ in range(5):
            with pytest.raises(OSError, match=f"thread {-number}"):
                jc.fit(box, number * X, Y, 1.0)
        return []

    box = jc.black_box(line)
    with ThreadPoolExecutor(4) as pool:
        slopes = np.concatenate(list(pool.map(work, [1, -1, 2, -2])))
    assert_allclose(slopes, np.full(10, SLOPE), rtol=1e-6)


@contextlib.contextmanager
def interrupted(monkeypatch):
    """Press Ctrl-C once a program has run for a while. The block must then end soon."""
    launch, once, pressed = programs._Program.launch, threading.Lock(), []

    def press():
        if once.acquire(blocking=False):
            pressed.append(time.monotonic())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    def timed(self, leaves):
        timer = threading.Timer(0.3, press)
        timer.start()
        try:
            return launch(self, leaves)
        finally:
            timer.cancel()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(programs._Program, "launch", timed)
        yield
    signal.signal(signal.SIGINT, handler)
    # JAX runs one thread's programs in order, so this waits for any that is left.
    assert run_next() == 3 and time.monotonic() - pressed[0] < 10


def run_next():
    return programs.run(jnp.add, "float64", np.array(1.0), np.array(2.0))


def slow_line(x, slope):
    """Its starts would take many minutes."""
    return slope * jax.lax.fori_loop(0, 30_000, lambda _, v: jnp.sqrt(v * v + slope * 1e-300), x)


@pytest.mark.parametrize("many", [False, True])
def test_ctrl_c_stops_the_work_itself(monkeypatch, many):
    with interrupted(monkeypatch):
        if many:
            jc.fit_many(slow_line, X, [Y] * 8, 1.0, starts=100_000)
        jc.fit(slow_line, X, Y, 1.0, starts=100_000)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.15


def test_ctrl_c_ends_the_calls_to_a_black_box(monkeypatch):
    calls = []

    def line(x, slope):
        calls.append(slope)
        time.sleep(0.01)
        return slope * x

    box = jc.black_box(line)
    with interrupted(monkeypatch):
        jc.fit(box, X, Y, 1.0, starts=2000)
    time.sleep(0.1)
    count = len(calls)
    time.sleep(0.1)
    assert len(calls) == count < 2000


def test_a_launch_raises_a_black_boxs_error_without_any_context():
    def fails_when_large(x, a):
        if a > 1:
            raise KeyError("too large")
        return a * x

    box = jc.black_box(fails_when_large)
    parameters, start = read_start(1.0, box)
    model = bind(box, parameters, np.ones(3), start, "float64")
    with pytest.raises(KeyError, match="too large"):
        programs.run(operator.call, "float64", model, np.ones(3), 2 * start)
