import numpy as np
import pytest

import jaxcal as jc
from jaxcal.core.parameters import read_start
from jaxcal.results.study import Predicted, Setup


@pytest.fixture
def study():
    """Ten estimates at the truth. The first failed, and six of the rest leave `b` open."""
    parameters, truth = read_start({"a": 1.0, "b": 2.0}, None)
    errors = np.where(np.arange(10) < 7, np.inf, 0.5)
    rows = {
        "status": (np.arange(10) == 0).astype(int),
        "dof": np.full(10, 30.0),
        "value": np.tile(truth, (10, 1)),
        "stderr": np.column_stack([np.full(10, 0.1), errors]),
        "value0": np.zeros(10),
        "stderr0": errors.copy(),
    }
    predictions = (Predicted("tail", np.array(0.5), True, 1000),)
    bounds = np.zeros(2), np.full(2, 5.0)  # which make even those intervals finite
    return Setup(parameters, truth, truth, bounds, 0.95, predictions).study(rows)


def test_an_infinite_error_is_counted_apart_and_does_not_cover(study):
    assert study.failures == 1
    assert study.undetermined == {"a": 0, "b": 6}
    assert study.coverage == {"a": 0.9, "b": 0.3}
    tail = study.predictions["tail"]
    assert (tail.undetermined, tail.coverage) == (6, 0.3)


@pytest.mark.parametrize("as_grid", [False, True])
def test_reports_and_frames_show_infinite_errors_apart(study, as_grid):
    result = jc.StudyGrid(("n",), {(50,): study}) if as_grid else study
    assert "1 failed, 6 with an infinite error" in str(result)
    assert "not determined" in str(result)
    frame = result.to_frame()
    assert list(frame["undetermined"]) == [0, 6, 6]
    assert list(frame["coverage"]) == [0.9, 0.3, 0.3]
    assert list(frame["mean_stderr"]) == pytest.approx([0.1, 0.5, 0.125])
