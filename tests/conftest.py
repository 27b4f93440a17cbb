import pytest

from tests.nist import DATA


@pytest.fixture(scope="session")
def data():
    """The folder of reference data, which is kept outside the project."""
    if not DATA.is_dir():
        pytest.skip("the reference data are not in ../shared/data")
    return DATA
