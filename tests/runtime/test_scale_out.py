import shutil
import socket
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcal as jc
from tests.runtime import jobs

pytestmark = pytest.mark.slow

ROUNDING = {"rtol": 1e-9, "atol": 1e-12}
DONE = 10_001  # replications that the first process finds in its checkpoint


def finished(processes, folders):
    deadline = time.monotonic() + 900
    # One that fails would leave the other waiting for it.
    while None in (codes := [process.poll() for process in processes]) and not any(codes):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert not any(codes), "\n".join((folder / "log").read_text() for folder in folders)
    return [dict(np.load(folder / "found.npz")) for folder in folders]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("one")


@pytest.fixture(scope="module")
def alone(home):
    return jobs.everything(home)


def assert_as_alone(found, alone, width):
    assert found["width"] == width
    for name in found.keys() - {"width"}:
        assert np.isfinite(alone[name]).all()
        assert_allclose(found[name], alone[name], err_msg=name, **ROUNDING)


def test_four_devices_give_the_result_of_one(launch, alone, tmp_path):
    (found,) = finished([launch("each_kind", tmp_path, devices=4)], [tmp_path])
    assert_as_alone(found, alone, width=4)


def test_two_processes_of_two_devices_give_the_result_of_one_and_resume_together(
    launch, alone, home, tmp_path_factory
):
    # Each has a disk of its own, and only the first holds the checkpoint.
    folders = [tmp_path_factory.mktemp("process") for _ in range(2)]
    shutil.copy(home / "study.jaxcal", folders[0])
    jobs.shorten(folders[0] / "study.jaxcal", DONE)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    processes = [
        launch("everything", folder, port, i, devices=2) for i, folder in enumerate(folders)
    ]
    first, second = finished(processes, folders)
    assert first.keys() == alone.keys()
    assert_as_alone(first, alone, width=4)
    saved_there = jc.load(folders[0] / "calibration.jaxcal", jobs.shifted)
    assert_allclose(saved_there.risk(), alone["reloaded_risk"], **ROUNDING)
    for name, values in first.items():
        assert_array_equal(second[name], values, err_msg=name)
    assert len(jc.load(folders[0] / "study.jaxcal")) == jobs.LONG
    assert not (folders[1] / "study.jaxcal").exists()
