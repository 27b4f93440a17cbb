import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def launch():
    """Start a job from `jobs.py` in its own process, which does not outlive the tests."""
    started = []

    def launch(job, folder, *cluster, devices=1):
        settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.runtime.jobs", job, folder, *map(str, cluster)],
                cwd=Path(__file__).parents[2],
                env=os.environ | settings | {"no_proxy": "127.0.0.1"},
                stdout=log,
                stderr=log,
            )
        started.append(process)
        return process

    yield launch
    for process in started:
        process.kill()
        process.wait()
