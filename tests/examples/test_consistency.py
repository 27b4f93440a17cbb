import dataclasses
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcal.examples import consistency
from jaxcal.examples.__main__ import main
from jaxcal.numerics import layout
from tests.compiler import optimiser

SIZES = {"n": [250], "m": [1000, 8000], "replications": 800}

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("optimised"),
    pytest.mark.filterwarnings("ignore::jaxcal.JaxcalWarning"),
]


@pytest.fixture(scope="module")
def grid():
    with layout.using(layout.CPU):
        return consistency.estimate(SIZES)


@pytest.mark.parametrize("size", ["SMALL", "LARGE"])
def test_it_finds_the_law_of_the_error(grid, size, monkeypatch, tmp_path, capsys):
    asked = []
    monkeypatch.setattr(consistency, "estimate", lambda sizes: asked.append(sizes) or grid)
    main(["consistency", "--folder", str(tmp_path), *["--large"] * (size == "LARGE")])
    assert asked == [getattr(consistency, size)]
    laws = re.findall(r"RMSE = (\S+) sqrt\(1/n \+ (\S+)/m\)", capsys.readouterr().out)
    scales, shares = np.array(laws, float).T
    # Maximum likelihood has variances σ²/n and σ²/2n, and each draw is as noisy as an observation.
    assert_allclose(scales[2], 0.5 * np.sqrt(0.75), rtol=0.15)
    assert_allclose(shares, 1, atol=0.7)
    assert (tmp_path / "consistency.png").read_bytes().startswith(b"\x89PNG")


def test_an_accelerators_layout_gives_the_same_replications(grid):
    card = dataclasses.replace(layout.ACCELERATOR, least_work=0)
    with layout.using(card), optimiser(on=False):
        found = consistency.estimate(SIZES | {"replications": 8})
    assert len(found) == 6
    for labels, cell in found.cells.items():
        wanted = grid.cells[labels]
        assert_array_equal(cell.status, wanted.status[:8])
        assert_allclose(cell.stderr, wanted.stderr[:8], rtol=1e-4)
        assert_allclose((cell.theta - wanted.theta[:8]) / cell.stderr, 0, atol=1e-6)
