import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxcal.numerics import layout
from tests.compiler import MINOR_PASSES, collect_garbage_rarely, on_large_stack, optimiser
from tests.nist import DATA


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config):
    rest = config.pluginmanager.subset_hook_caller("pytest_cmdline_main", [sys.modules[__name__]])
    return on_large_stack(lambda: rest(config=config))


def pytest_configure():
    collect_garbage_rarely()
    jax.config.update("jax_traceback_in_locations_limit", 0)
    # For the tests' own `jax.jit`. jaxcal's programs name their options.
    flags = [os.environ.get("XLA_FLAGS", ""), f'--xla_disable_hlo_passes="{MINOR_PASSES}"']
    if jax.__version_info__ < (0, 11):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join(flags).strip()


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator",
        action="store_true",
        help="run even the smallest work on the default device, in the accelerator's layout",
    )


@pytest.fixture(scope="session", autouse=True)
def chosen_layout(request):
    forced = dataclasses.replace(layout.ACCELERATOR, least_work=0)
    with layout.using(forced if request.config.getoption("--accelerator") else None):
        yield


@pytest.fixture(scope="module")
def on_cpu():
    with layout.using(layout.CPU), jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(scope="session", autouse=True)
def unoptimised():
    """Most tests compile much and run little, so the optimiser is off unless they ask for it."""
    with optimiser(on=False):
        yield


@pytest.fixture(scope="module", autouse=True)
def survivors_set_aside():
    collect_garbage_rarely()


@pytest.fixture(scope="module")
def optimised():
    """For tests of accuracy or of the compiler, and those that run much: as users compile."""
    with optimiser(on=True):
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of reference data, which is kept outside the project."""
    if not DATA.is_dir():
        pytest.skip("the reference data are not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def launch():
    """Start a job from `runtime/jobs.py` in its own process, which does not outlive the tests."""
    started = []

    def launch(job, folder, *cluster, devices=1):
        settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
        with (folder / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "tests.runtime.jobs", job, folder, *map(str, cluster)],
                cwd=Path(__file__).parents[1],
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
