import dataclasses

import jax
import pytest

from jaxcal.numerics import layout
from jaxcal.runtime import compiling
from tests.nist import DATA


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


@pytest.fixture(scope="module")
def unoptimised():
    """Compile in two thirds of the time, for tests that run little and are not about the compiler."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(compiling._CPU_OPTIONS, "xla_backend_optimization_level", 0)
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of reference data, which is kept outside the project."""
    if not DATA.is_dir():
        pytest.skip("the reference data are not in ../shared/data")
    return DATA
