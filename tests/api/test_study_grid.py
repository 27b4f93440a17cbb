"""Grids of studies, their checkpoints, and what `generate` may return."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.api import grid as grids
from jaxcal.api import running
from jaxcal.runtime import programs
from jaxcal.storage.checkpoint import Checkpoint

X = np.linspace(1, 2, 12)
VARY = {"noise": [0.1, 0.2, 0.4], "start": {"low": 1.0, "$high$ <b>": 3.0}}
MEAN = jc.contrasts.Mean()


def line(x, k):
    return k * x


def scaled(x, theta):
    return theta * x


def fits(**options):
    return jc.study_grid(
        jc.study_fit, line, X, 2.0, **{"replications": 400, "vary": VARY} | options
    )


@pytest.fixture(scope="module")
def grid():
    return fits()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "grid.checkpoint"


@pytest.fixture
def computed(monkeypatch):
    """The first and last replication of every stretch that is computed."""
    stretches, segments = [], running.segments

    def watched(batch, first, end):
        stretches.extend([(first, end)] if first < end else [])
        return segments(batch, first, end)

    monkeypatch.setattr(running, "segments", watched)
    return stretches


def test_a_cell_equals_its_study_run_alone(grid):
    alone = jc.study_fit(line, X, 2.0, noise=0.2, start=1.0, replications=400)
    assert_array_equal(grid.cell(noise=0.2, start="low").theta, alone.theta)
    assert len(grid) == 6
    assert grid.labels == {"noise": (0.1, 0.2, 0.4), "start": ("low", "$high$ <b>")}


def test_the_table_has_each_figure_with_the_error_that_theory_gives(grid):
    frame = grid.to_frame()
    assert list(frame.columns[:3]) == ["noise", "start", "parameter"]
    assert list(frame.parameter) == ["k"] * 6
    sd = frame.noise / np.linalg.norm(X)
    assert (abs(frame.bias) < 4 * frame.bias_stderr).all()
    assert (abs(frame.rmse - sd) < 4 * frame.rmse_stderr).all()
    assert (abs(frame.coverage - 0.95) < 4 * frame.coverage_stderr).all()
    assert_allclose(frame.bias_stderr, sd / np.sqrt(400), rtol=0.15)
    assert_allclose(frame.rmse_stderr, sd / np.sqrt(800), rtol=0.3)
    assert_allclose(frame.rmse, [study.rmse for study in grid])
    assert not frame.failures.any()


def test_labels_stay_text_in_print_html_and_plots(grid):
    assert "$high$ <b>" in str(grid)
    assert "$high$ &lt;b&gt;" in grid._repr_html_()
    figure = grid.plot()
    figure.canvas.draw()
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == ["start=low", r"start=\$high\$ <b>"]
    assert_allclose(figure.axes[0].lines[0].get_ydata(), grid.to_frame().rmse[::2])
    pyplot.close(figure)


def test_a_wrong_label_names_the_right_ones(grid):
    with pytest.raises(KeyError, match=r"noise=0.3, only \[0.1, 0.2, 0.4\]"):
        grid.cell(noise=0.3, start="low")
    with pytest.raises(TypeError, match="needs start="):
        grid.cell(noise=0.1)
    with pytest.raises(TypeError, match="does not vary n"):
        grid.cell(n=3)


def test_values_without_labels_get_some_that_survive_a_file(path):
    sigmas = [np.full(12, 0.1), np.full(12, 0.2)]
    made = fits(vary={"sigma": sigmas, "seed": np.arange(2)})
    assert made.labels["seed"] == (0, 1)
    made.save(path)
    assert jc.load(path).to_frame().equals(made.to_frame())
    for each in (made, jc.load(path)):
        assert_allclose(each.cell(sigma=np.full(12, 0.2), seed=1).stderr, 0.2 / np.linalg.norm(X))
        with pytest.raises(KeyError, match="no cell with sigma="):
            each.cell(sigma=np.full(12, 0.3), seed=1)


def test_functions_with_one_name_are_never_taken_for_each_other(path):
    sources = [lambda key, sd=sd: 2 * X + sd * jax.random.normal(key, X.shape) for sd in (1, 0.01)]
    made = fits(vary={"generate": sources}, checkpoint=path)
    assert made.cell(generate=sources[1]).rmse < 0.01
    assert jc.load(path).cell(generate="<lambda> #2").rmse < 0.01
    with pytest.raises(KeyError, match="by its label"):
        jc.load(path).cell(generate=sources[1])


def test_calibrations_see_the_same_data_and_share_a_program_across_m():
    options = {"inputs": stats.expon(), "contrast": MEAN, "n": 40, "replications": 30}
    options["predict"] = {"mean": (MEAN, 2.0)}
    known = set(programs._programs)
    made = jc.study_grid(jc.study_calibration, scaled, 2.0, vary={"m": [1500, 30_000]}, **options)
    assert len(set(programs._programs) - known) == 1
    few, many = made
    # Each predicts its own sample's mean exactly, whatever its draws are.
    assert_allclose(few.predictions["mean"].value, many.predictions["mean"].value, rtol=1e-6)
    # Sobol draws leave far less than the 1 / √m of independent ones.
    assert 0 < np.std(few.theta / many.theta) * np.sqrt(1500) < 0.3
    assert list(made.to_frame().parameter) == ["theta", "mean"] * 2
    assert_allclose(jc.study_calibration(scaled, 2.0, m=1500, **options).theta, few.theta, 1e-12)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"vary": {"noise": [0.1, -1]}}, ValueError, "cell noise=-1: noise must"),
        ({"vary": {"noise": [0.1], "loss": ["huber", "hubber"]}}, ValueError, "loss=hubber: loss"),
        ({"vary": {"noise": [0.1], "nois": [1]}}, TypeError, "no option 'nois'"),
        ({"vary": {"noise": 0.1}}, TypeError, "must be a list"),
        ({"vary": {"loss": "huber"}}, TypeError, "must be a list"),
        ({"vary": {"noise": []}}, ValueError, "is empty"),
        ({"vary": {"noise": [0.1, 0.1]}}, ValueError, "twice"),
        ({"vary": {}}, TypeError, "vary must be a dict"),
        ({"vary": {"checkpoint": ["a"]}}, ValueError, "not an argument that can differ"),
        ({"noise": 0.1}, TypeError, "both in vary and"),
        ({"vary": {"seed": range(200), "noise": range(200)}}, ValueError, "40,000 cells"),
        # This one shows only in a trace of the whole fit.
        ({"noise": 1, "vary": {"weights": [None, lambda f: f[:3]]}}, ValueError, "<lambda>: "),
    ],
)
def test_a_bad_cell_is_refused_before_any_runs(change, error, message, computed, path):
    with pytest.raises(error, match=message):
        fits(checkpoint=path, **change)
    assert not computed and not path.exists()


def test_inputs_or_conditions_that_are_not_finite_are_refused_before_any_cell_runs(computed):
    def run(**vary):
        options = {"n": 3, "replications": 9, "vary": vary}
        return jc.study_grid(jc.study_calibration, lambda x, t: t * x["u"], 1.0, **options)

    with pytest.raises(ValueError, match=r"inputs\['u'\].* draws NaN"):
        run(inputs=[{"u": stats.norm()}, {"u": stats.Normal(mu=0, sigma=-1)}])
    with pytest.raises(ValueError, match="conditions has values that are not finite"):
        run(inputs=[{"u": stats.norm()}], conditions=[None, {"c": [1, np.nan, 2]}])
    assert not computed


def test_only_a_study_makes_a_grid():
    with pytest.raises(TypeError, match=r"jc\.study_fit or jc\.study_calibration"):
        jc.study_grid(jc.fit, line, X, X, 1.0, vary={"loss": ["huber"]})


def test_a_killed_grid_keeps_every_finished_chunk(grid, path, monkeypatch, computed):
    append, snapshots = Checkpoint.append, []

    def watched(self, *arguments):
        append(self, *arguments)
        snapshots.append(path.read_bytes())

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "append", watched)
        fits(checkpoint=path)
    finished = path.read_bytes()
    for content in (snapshots[2], snapshots[3][:-50]):  # between two writes, and within one
        path.write_bytes(content)
        so_far = jc.load(path)
        assert 0 < sum(map(len, so_far)) < 2400
        assert_array_equal(next(iter(so_far)).theta, next(iter(grid)).theta)
        computed.clear()
        assert fits(checkpoint=path).to_frame().equals(grid.to_frame())
        new = sum(end - first for first, end in computed if end == 400)
        assert new == 2400 - sum(map(len, so_far))
        assert path.read_bytes() == finished
    assert list(path.parent.iterdir()) == [path]


def test_a_grid_grows_and_never_loses_a_cell(grid, path, computed):
    fits(checkpoint=path, replications=300, vary=VARY | {"noise": [0.2]})
    computed.clear()
    assert_allclose(fits(checkpoint=path).to_frame().rmse, grid.to_frame().rmse, rtol=1e-12)
    assert [s for s in computed if s[1] == 400] == [(0, 400)] * 2 + [(300, 400)] * 2 + [
        (0, 400)
    ] * 2
    content = path.read_bytes()
    fewer = fits(checkpoint=path, replications=390, vary=VARY | {"noise": [0.4]})
    assert [len(study) for study in fewer] == [390] * 2
    assert path.read_bytes() == content


def test_another_grids_checkpoint_is_refused_before_any_cell_runs(path):
    fits(checkpoint=path, vary=VARY | {"noise": [0.4]})
    content = path.read_bytes()
    with pytest.raises(ValueError, match=r"noise=0\.4.*differs in seed"):
        fits(checkpoint=path, seed=1)
    with pytest.raises(ValueError, match="varies noise, start, and this one nothing"):
        jc.study_fit(line, X, 2.0, noise=0.4, replications=9, checkpoint=path)
    assert path.read_bytes() == content


def test_programs_beyond_the_first_few_are_dropped_after_use(monkeypatch):
    monkeypatch.setattr(grids, "_COMPILED_AHEAD", 1)
    known = set(programs._programs)
    vary = {"x": [X[:5], X[:6]]}
    made = jc.study_grid(jc.study_fit, line, truth=2.0, sigma=1, replications=9, vary=vary)
    assert len(set(programs._programs) - known) == 1
    assert_allclose([s.stderr[0] for s in made], [1 / np.linalg.norm(x) for x in vary["x"]])


def test_failures_are_counted_by_cell_and_warned_of_once():
    with pytest.warns(jc.ConvergenceWarning, match="800 of 1,600") as caught:
        made = fits(start=50.0, vary={"max_steps": [1, 99], "noise": [0.1, 0.2]}, bounds=(0, 99))
    assert len(caught) == 1 and caught[0].filename == __file__
    assert list(made.to_frame().failures) == [400, 400, 0, 0]
    assert "800 failed" in str(made)


def test_generate_may_return_each_samples_own_inputs_and_weights():
    def generate(key):
        for_x, for_noise = jax.random.split(key)
        x = jax.random.uniform(for_x, (12,), minval=0.1, maxval=5)
        return {"x": x, "y": 2 * x + x**2 * jax.random.normal(for_noise, (12,)), "weights": x**-4}

    study = jc.study_fit(line, None, 2.0, generate=generate, replications=4000)
    assert abs(study.coverage - 0.95) < 4 * study.coverage_stderr  # exact, with the right weights
    assert np.median(study.stderr) < 0.5
    with pytest.raises(ValueError, match="returns weights, so the study takes no sigma"):
        jc.study_fit(line, None, 2.0, generate=generate, replications=9, sigma=1)
    with pytest.raises(ValueError, match="needs y, and may have x, weights"):
        jc.study_fit(line, X, 2.0, generate=lambda key: {"data": jnp.ones(12)}, replications=9)


def test_a_regression_predicts_from_the_inputs_that_were_generated():
    def generate(key):
        x = 5 + jax.random.normal(key, (40,))
        return x, 2 * x + 1e-6 * jnp.sin(99 * x)

    options = {"contrast": jc.contrasts.Regression(None), "predict": {"mean": (MEAN, 10.0)}}
    study = jc.study_calibration(scaled, 2.0, n=40, generate=generate, replications=200, **options)
    mean = study.predictions["mean"]
    assert abs(mean.value.mean() - 10) < 4 * 2 / np.sqrt(40 * 200)
    assert mean.coverage > 0.88


def test_laws_that_the_host_draws_are_new_in_each_replication():
    inputs = {"angle": stats.vonmises(2), "gain": stats.expon()}
    options = {"n": 100, "m": 100, "inputs": inputs, "contrast": MEAN, "replications": 400}
    study = jc.study_calibration(lambda x, t: t + x["angle"] * x["gain"], 1.0, **options)
    wanted = np.sqrt(2 * inputs["angle"].var() * (1 / 100 + 1 / 100))
    assert_allclose(study.rmse, wanted, rtol=4 / np.sqrt(800))
