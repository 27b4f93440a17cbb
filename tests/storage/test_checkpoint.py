import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.numerics import layout
from jaxcal.storage.archive import write_archive
from jaxcal.storage.checkpoint import Checkpoint
from tests.archives import read_archive
from tests.compiler import optimiser
from tests.runtime.jobs import LONG, MOMENTS, TRUTH, X, decay, shifted, shorten, study, table

ROUNDING = {"rtol": 1e-9, "atol": 1e-12}


@pytest.fixture(scope="module")
def unbroken():
    with optimiser(on=True):  # most tests here run this program over the whole study
        return table(study())


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    path = tmp_path_factory.mktemp("complete") / "study.jaxcal"
    study(checkpoint=path)
    return path.read_bytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.jaxcal"


def done(path):
    return len(jc.load(path))


def test_a_killed_study_resumes_and_equals_an_unbroken_one(launch, unbroken, path):
    assert launch("killed", path.parent).wait(600) == -signal.SIGKILL
    assert 0 < done(path) < LONG
    assert_allclose(table(study(checkpoint=path)), unbroken, **ROUNDING)
    assert done(path) == LONG


def test_an_interrupted_study_keeps_all_that_it_had_done(unbroken, path, monkeypatch):
    stored = []

    append = Checkpoint.append

    def interrupt_the_third(self, labels, begin, cell):
        if len(stored) == 2:
            raise KeyboardInterrupt
        stored.append(cell.done)
        append(self, labels, begin, cell)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "append", interrupt_the_third)
        with layout.using(layout.CPU):  # an accelerator would take all in one chunk
            study(checkpoint=path)
    assert done(path) == sum(stored) < LONG
    assert_allclose(table(study(checkpoint=path)), unbroken, **ROUNDING)


def test_a_finished_checkpoint_returns_what_it_holds(complete, unbroken, path):
    path.write_bytes(complete)
    assert_array_equal(table(study(checkpoint=path)), unbroken)
    assert path.read_bytes() == complete
    header, arrays = read_archive(path)
    # This shows that the last replication is read, and not run again.
    arrays["progress.cells.0.rows.value"][-1] = 42
    write_archive(path, header, arrays)
    assert study(checkpoint=path).theta["k"][-1] == 42


@pytest.mark.parametrize(
    "change",
    [
        {"model": lambda x, p: decay(1.001 * x, p)},
        {"truth": {**TRUTH, "k": 1.4}},
        {"seed": 1},
        {"noise": 0.0501},
        {"level": 0.9},
        {"bounds": (0, np.inf)},
        {"loss": "huber"},
        {"sigma": 0.05},
    ],
    ids=lambda change: next(iter(change)),
)
def test_the_checkpoint_of_another_study_is_refused_and_left(complete, path, change):
    path.write_bytes(complete)
    with pytest.raises(ValueError, match="belongs to another study"):
        study(checkpoint=path, **change)
    assert path.read_bytes() == complete


def test_other_files_are_never_overwritten(complete, path):
    jc.fit_linear(X, X**2).save(path)
    cases = {path.read_bytes(): "a saved result", complete[:-99]: "damaged", b"": "damaged"}
    for content, message in cases.items():
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            study(checkpoint=path)
        assert path.read_bytes() == content


def test_a_path_that_cannot_serve_is_refused_before_any_work(tmp_path):
    with pytest.raises(ValueError, match="does not exist"):
        study(checkpoint=tmp_path / "missing" / "study.jaxcal")
    with pytest.raises(ValueError, match="cannot be read"):
        study(checkpoint=tmp_path)


def test_failed_replications_do_not_vouch_for_a_checkpoint(path):
    def run():
        def generate(key):
            rare = jax.random.uniform(key) < 0.01
            return jnp.where(rare, X + jax.random.normal(key, X.shape), jnp.nan)

        line = {"generate": generate, "replications": 2000, "checkpoint": path}
        return jc.study_fit(lambda x, k: k * x, X, 1.0, **line)

    with pytest.warns(jc.ConvergenceWarning):
        run()
    header, arrays = read_archive(path)
    converged = np.flatnonzero(arrays["progress.cells.0.rows.status"] == 0)
    assert converged[2] > 64  # beyond the first replications that are repeated
    arrays["progress.cells.0.rows.value"][converged[2]] += 1
    write_archive(path, header, arrays)
    with pytest.raises(ValueError, match="its results are not those"):
        run()


def test_a_replication_depends_on_neither_their_number_nor_the_chunks(unbroken):
    assert_allclose(table(study(replications=7)), unbroken[:7], **ROUNDING)
    assert len(np.unique(unbroken[:, 0])) == LONG


def test_a_study_of_calibrations_resumes_and_does_not_depend_on_its_length(path):
    def run(replications, **options):
        fixed = {"n": 50, "inputs": stats.norm(), "m": 999, "contrast": MOMENTS}
        return jc.study_calibration(
            shifted, [1.0, 2.0], replications=replications, **fixed | options
        )

    whole = table(run(5, checkpoint=path))
    assert_allclose(table(run(2)), whole[:2], **ROUNDING)
    shorten(path, 2)
    with pytest.raises(ValueError, match="belongs to another study"):
        run(5, checkpoint=path, inputs=stats.logistic())
    assert_allclose(table(run(5, checkpoint=path)), whole, **ROUNDING)


@pytest.mark.parametrize("keep", [False, True])
def test_the_bar_shows_when_asked_and_never_when_refused(capsys, path, keep):
    study(progress=False, checkpoint=path if keep else None)
    assert capsys.readouterr() == ("", "")
    study(progress=True, checkpoint=path if keep else None)
    shown = capsys.readouterr().err
    assert "replications" in shown and f"/{LONG}" in shown
