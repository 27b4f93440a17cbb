import dataclasses
import datetime
import json
import pickle
import zipfile
from collections.abc import Mapping
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import jaxcal as jc
from jaxcal.runtime import binding
from jaxcal.runtime.programs import run
from jaxcal.simulation.draws.inputs import read_inputs
from jaxcal.simulation.outputs import value_at
from jaxcal.storage import laws
from jaxcal.storage.archive import FORMAT_VERSION, write_archive
from tests.archives import read_archive
from tests.fixtures import make
from tests.fixtures.make import LINE, NOISE, SAMPLE, X, Y, decay, shifted

KINDS = [
    "fit",
    "linear",
    "fits",
    "calibration",
    "regression",
    "study",
    "study_grid",
    "prediction",
    "fit_comparison",
    "calibration_comparison",
]
WRONG = "does not reproduce the saved result"
ROUNDING = {"rtol": 1e-9, "atol": 1e-12}


@pytest.fixture(scope="module")
def results():
    return make.results(make.LARGE_SAMPLE, make.LARGE_M)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.jaxcal"


@pytest.fixture
def reload(path):
    """Save and load twice, giving any code only at the end."""

    def reload(result, *model, **code):
        result.save(path)
        first = path.read_bytes()
        jc.load(path).save(path)
        assert path.read_bytes() == first
        return jc.load(path, *model, **code)

    return reload


def assert_same(new, old):
    """Every public value agrees exactly, at any depth."""
    if isinstance(old, Mapping):
        assert list(new) == list(old)
        assert_same(list(new.values()), list(old.values()))
    elif isinstance(old, list | tuple):
        assert type(new) is type(old)
        for parts in zip(new, old, strict=True):
            assert_same(*parts)
    elif dataclasses.is_dataclass(old):
        assert type(new) is type(old)
        for name in dir(old):
            if name == "contrast":
                assert repr(new.contrast) == repr(old.contrast)
            elif isinstance(old, jc.Fits) and name in ("fitted", "residuals"):
                continue  # which a batch computes from the model
            elif not name.startswith("_") and not callable(getattr(old, name)):
                assert_same(getattr(new, name), getattr(old, name))
    else:
        assert type(new) is type(old)
        assert_array_equal(new, old, strict=True)


def assert_close(new, old):
    if isinstance(old, jc.Prediction):
        new, old = ([p.value, p.stderr, p.low, p.high] for p in (new, old))
    assert_allclose(jax.tree.leaves(new), jax.tree.leaves(old), **ROUNDING)


@pytest.mark.parametrize("kind", KINDS)
def test_every_value_and_the_report_survive_without_the_model(results, reload, kind):
    result, loaded = results[kind], reload(results[kind])
    assert_same(loaded, result)
    assert str(loaded) == str(result)
    assert loaded._repr_html_() == result._repr_html_()
    if hasattr(result, "interval"):
        assert_same(loaded.interval(), result.interval())


@pytest.mark.parametrize("kind", ["fit", "fits", "calibration"])
def test_derive_needs_no_model(results, reload, kind):
    def product(theta):
        return jnp.prod(jnp.array(jax.tree.leaves(theta)))

    assert_close(reload(results[kind]).derive(product), results[kind].derive(product))


def test_a_linear_fit_needs_no_model_at_all(results, reload):
    fit, loaded = results["linear"], reload(results["linear"])
    assert_close(loaded.predict(LINE[:2], noise=True), fit.predict(LINE[:2], noise=True))
    assert_close(loaded.interval(method="profile"), fit.interval(method="profile"))


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("fit", lambda fit: fit.predict([0.5, 1.5], noise=True)),
        ("fit", lambda fit: fit.interval(method="profile")),
        ("fit", lambda fit: fit.interval(method="bootstrap", replications=39)),
        ("fits", lambda fits: fits[2].residuals),
        ("calibration", lambda cal: cal.predict(jc.contrasts.Mean())),
        ("calibration", lambda cal: cal.density([0.0, 1.0])),
        ("calibration", lambda cal: cal.simulate(3)),
        ("calibration", lambda cal: cal.risk()),
        ("regression", lambda cal: cal.predict(jc.contrasts.Mean())),
        ("regression", lambda cal: cal.risk()),
    ],
)
def test_what_needs_the_model_says_so_and_comes_back_with_it(results, reload, kind, use):
    with pytest.raises(ValueError, match=r"jc\.load\(path, model="):
        use(reload(results[kind]))
    assert_close(use(reload(results[kind], make.MODELS[kind])), use(results[kind]))


def test_a_regression_travels_in_a_pickle_and_has_its_mean_square_for_a_risk(results):
    arrived = pickle.loads(pickle.dumps(results["regression"]))
    assert isinstance(arrived, jc.Calibration)
    residuals = make.LARGE_SAMPLE - shifted(arrived.contrast.x, arrived.theta)
    assert_allclose(arrived.risk(), np.mean(residuals**2), **ROUNDING)
    assert not arrived.simulation_share.any()


@pytest.mark.parametrize("kind", make.MODELS)
def test_the_wrong_model_is_refused(results, reload, kind):
    right = make.MODELS[kind]
    for wrong in (lambda x, p: 1.01 * right(x, p), lambda x, p: p["unknown"] * x):
        with pytest.raises(ValueError, match=WRONG):
            reload(results[kind], wrong)


@pytest.mark.parametrize("kind", make.MODELS)
def test_the_file_is_the_same_after_a_load_with_the_model(results, reload, path, kind):
    loaded = reload(results[kind], make.MODELS[kind])
    before = path.read_bytes()
    loaded.save(path)
    assert path.read_bytes() == before


def test_a_prediction_binds_the_model_once(results, monkeypatch):
    bind = mock.Mock(wraps=binding.bind)
    for module in ("results.fit", "results.unchanged", "simulation.build"):
        monkeypatch.setattr(f"jaxcal.{module}.bind", bind)
    results["fit"].predict([0.5, 1.5])
    assert bind.call_count == 1
    results["calibration"].predict(jc.contrasts.Mean())
    assert bind.call_count == 2


def test_code_that_does_not_belong_to_the_result_is_refused(results, reload):
    with pytest.raises(ValueError, match="no use for weights="):
        reload(results["fit"], decay, weights=jnp.abs)
    with pytest.raises(ValueError, match=r"calibrated with LogDensity\(\), not Mean"):
        reload(results["calibration"], contrast=jc.contrasts.Mean())
    with pytest.raises(ValueError, match=WRONG):
        reload(results["calibration"], shifted, inputs=stats.norm(0, 1.1))
    with pytest.raises(ValueError, match="start must have the structure"):
        reload(results["fit"], start=[1.0, 1.0, 0.0])


def test_a_weights_function_comes_back_by_its_keyword(reload):
    def weights(fitted):
        return fitted**-2

    fit = jc.fit_linear(LINE, 3 + X + NOISE / 10, weights=weights)
    assert_same(reload(fit), fit)
    with pytest.raises(ValueError, match="weights="):
        reload(fit).predict(LINE[:2], noise=True)
    with pytest.raises(ValueError, match=WRONG):
        reload(fit, weights=lambda fitted: 1 / fitted)
    again = reload(fit, weights=weights)
    assert_close(again.predict(LINE[:2], noise=True), fit.predict(LINE[:2], noise=True))


def test_odd_keys_complex_data_gaps_bounds_and_groups_survive(reload):
    odd, pair = "$array/../é\n<b>", (1, b"\xff")

    def model(x, p):
        return p[odd] / (1 + 1j * x[0]["$scalar"] * p[7][pair]) + p[None][0] * x[1][2.5]

    w = np.logspace(-1, 1, 25)
    y = 3 / (1 + 0.7j * w) + 0.01 * (NOISE + 1j * NOISE[::-1])
    y[3], w[5] = np.nan, np.inf
    days = np.repeat([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)], [12, 13])
    fit = jc.fit(
        model,
        ({"$scalar": w}, {2.5: np.ones(25), np.inf: None}),
        y,
        {odd: 1.0, 7: {pair: 1.0}, None: [0.0, 0.0]},
        fixed=["None"],
        bounds={odd: (0, None)},
        noise_groups=days,
        nan_policy="omit",
    )
    assert np.isnan(fit.fitted[5]) and np.isnan(fit.residuals[3])
    assert_same(reload(fit), fit)
    assert_same(reload(fit, model), fit)


def test_infinite_errors_survive(reload):
    with pytest.warns(jc.IdentifiabilityWarning):
        fit = jc.fit_linear(np.column_stack([LINE, X]), Y, sigma=0.5 * np.eye(25) + 0.1)
    assert np.isinf(fit.stderr[1:]).all()
    assert_same(reload(fit), fit)


def test_fits_keep_their_own_inputs_masks_and_failures(reload):
    ys = np.ma.masked_array(np.stack([np.full(25, np.nan), X + NOISE, 2 * X + NOISE]))
    ys[1, 4] = np.ma.masked
    own = {"per_fit": ["x", "start", "sigma"], "sigma": [1.0, 2.0, 3.0]}
    with pytest.warns(jc.ConvergenceWarning):
        fits = jc.fit_many(shifted, np.stack([X, X + 1, X + 2]), ys, np.ones((3, 2)), **own)
    assert_same(reload(fits), fits)
    assert_same(reload(fits, shifted)[1], fits[1])


def test_a_small_noise_group_keeps_its_degrees_of_freedom(reload):
    def levels(x, p):
        return jnp.where(x > 0, p[0], p[1])

    x = (np.arange(25) < 3).astype(float)
    fit = jc.fit(levels, x, NOISE, [0, 0], noise_groups=x)
    fits = jc.fit_many(levels, x, np.stack([NOISE, 2 * NOISE]), [0, 0], noise_groups=x)
    for result in (fit, fits):
        for restored in (reload(result), pickle.loads(pickle.dumps(result))):
            assert_same(restored.interval(), result.interval())
            widths = (restored.interval()[1] - restored.theta) / restored.stderr
            assert_allclose(widths / stats.t.ppf(0.975, [2, 21]), 1, rtol=1e-6)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Line:
    level: float
    slope: float

    def at(self, x):
        return self.level + self.slope * x


def test_own_classes_become_named_tuples_until_they_are_given(reload):
    def model(x, p):
        return p.at(x.at(2))

    x = Line(X, X**2)
    fit = jc.fit(model, x, Y, Line(0.0, 1.0))
    assert reload(fit).theta.slope == fit.theta.slope
    with pytest.raises(ValueError, match="start= and x="):
        reload(fit, model)
    loaded = reload(fit, model, start=Line(5.0, 5.0), x=x)
    assert loaded.theta == fit.theta
    assert_close(loaded.predict(x), fit.predict(x))


class Squares:
    def __init__(self, power=2):
        self.power = power

    def features(self, y):
        return y

    def psi(self, rho, y):
        return (rho - y) ** self.power


def test_a_sampler_and_an_own_contrast_come_back_by_their_keywords(reload):
    def sampler(key, size):
        return {"noise": jax.random.normal(key, (size,))}

    def simulator(x, rate):
        return rate * x["speed"] + x["noise"]

    speed = 1.0 + np.arange(25) % 2
    code = {"inputs": sampler, "contrast": Squares()}
    cal = jc.calibrate(
        simulator, 2 * speed + NOISE, 1.0, m=9_001, conditions={"speed": speed}, seed=5, **code
    )
    assert str(reload(cal)) == str(cal)
    with pytest.raises(ValueError, match="inputs="):
        reload(cal, simulator).simulate(3)
    partly = reload(cal, simulator, inputs=sampler)
    assert_close(partly.simulate(3), cal.simulate(3))
    for use in (partly.risk, partly.profile):
        with pytest.raises(ValueError, match="contrast="):
            use()
    with pytest.raises(ValueError, match=f"contrast {WRONG}"):
        reload(cal, simulator, inputs=sampler, contrast=Squares(4))
    with pytest.raises(ValueError, match="calibrated with: a sampler"):
        reload(cal, simulator, inputs={"noise": stats.norm()})
    assert_close(reload(cal, simulator, **code).risk(), cal.risk())


class Mirrored(stats.rv_continuous):
    def _ppf(self, q):
        return -q


def test_scipy_laws_and_ready_arrays_are_stored():
    inputs = read_inputs(
        {
            "shaped": stats.weibull_min(2, scale=3),
            "vector": stats.norm([0, 1], np.array([1, 2])),
            "unbounded": stats.truncnorm(0, np.inf),
            "count": stats.poisson(mu=3),
            "joint": stats.multivariate_normal([0, 1], [[2, 1], [1, 2]]),
            "rest": (SAMPLE, {"constant": 2.0}),
        }
    )
    again = laws.read_inputs(laws.write_inputs(inputs), inputs.tabulated, inputs.source.name)
    assert_same(again.draw(20, (3,)), inputs.draw(20, (3,)))


@pytest.mark.parametrize(
    "law", [Mirrored(name="uniform")(), stats.rv_discrete(values=([1, 2], [0.5, 0.5]))]
)
def test_a_law_that_is_code_is_not_stored_as_another(law):
    assert laws.write_inputs(read_inputs(law)) is None


def test_a_file_can_name_nothing_but_a_distribution(results, path, monkeypatch):
    calls = []
    monkeypatch.setattr(stats, "describe", lambda *given: calls.append(given))
    results["calibration"].save(path)
    header, arrays = read_archive(path)
    header["result"]["inputs"]["name"] = "describe"
    write_archive(path, header, arrays)
    with pytest.raises(ValueError, match="damaged"):
        jc.load(path)
    assert not calls


def test_a_truncated_or_altered_file_is_refused_or_unharmed(results, path):
    results["prediction"].save(path)
    content = path.read_bytes()
    for size in range(0, len(content), 37):
        path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="damaged"):
            jc.load(path)
    for i in range(0, len(content), 3):
        path.write_bytes(content[:i] + bytes([content[i] ^ 0x11]) + content[i + 1 :])
        try:
            loaded = jc.load(path)
        except ValueError as error:
            assert "damaged" in str(error)
        else:  # a zip file has bytes that mean nothing, such as dates
            assert_same(loaded, results["prediction"])


def test_foreign_and_incomplete_files_are_refused(results, path):
    with path.open("wb") as file:
        np.savez(file, theta=np.ones(3))
    with pytest.raises(ValueError, match="not written by jaxcal"):
        jc.load(path)
    results["fit"].save(path)
    header, _ = read_archive(path)
    write_archive(path, header, {})
    with pytest.raises(ValueError, match="damaged"):
        jc.load(path)


def test_pickled_arrays_are_refused(results, path):
    results["prediction"].save(path)
    with zipfile.ZipFile(path, "a") as archive, archive.open("extra.npy", "w") as member:
        np.save(member, np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="damaged"):
        jc.load(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    write_archive(path, {"version": FORMAT_VERSION + 1}, {})
    with pytest.raises(ValueError, match="Upgrade jaxcal"):
        jc.load(path)


def test_a_checkpoint_loads_as_its_study(path):
    study = make.study(path)
    assert_same(jc.load(path), study)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(results, path, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    results["fit"].save(path)
    before = path.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="No space"):
        results["linear"].save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == before


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
class TestFilesOfEveryFormat:
    @pytest.mark.parametrize("kind", [*KINDS, *make.MEASURED])
    def test_results_load_with_their_figures(self, version, kind):
        folder = make.FOLDER / f"format-{version}"
        expected = json.loads((folder / "figures.json").read_text()).get(kind)
        if expected is None:
            pytest.skip("this format had no such result")
        model = (make.MODELS | make.MEASURED).get(kind)
        found = make.figures(jc.load(folder / f"{kind}.jaxcal", model))
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            assert_allclose(found[name], values, **ROUNDING)

    def test_a_checkpoint_is_taken_up(self, version, path):
        folder = make.FOLDER / f"format-{version}"
        path.write_bytes((folder / "checkpoint.jaxcal").read_bytes())
        assert_array_equal(make.study(path).theta, jc.load(folder / "study.jaxcal").theta)

    def test_a_checkpoint_loads_and_grows(self, version, path):
        folder = make.FOLDER / f"format-{version}"
        saved = jc.load(folder / "study.jaxcal")
        loaded = jc.load(folder / "checkpoint.jaxcal")
        assert str(loaded) == str(saved)
        assert_same(loaded.interval(), saved.interval())
        path.write_bytes((folder / "checkpoint.jaxcal").read_bytes())
        more = {"noise": 0.1, "replications": 12, "checkpoint": path}
        grown = jc.study_fit(lambda x, k: k * x, X, 2.0, **more)
        assert_array_equal(grown.theta[:9], saved.theta)
        assert_same(jc.load(path), grown)

    @pytest.mark.parametrize("name", ["law", "sampler"])
    def test_a_checkpoint_of_calibrations_loads_with_its_predictions(self, version, name):
        folder = make.FOLDER / f"format-{version}"
        loaded, saved = (jc.load(folder / f"{name}.{end}") for end in ("checkpoint", "jaxcal"))
        assert_same([loaded.theta, loaded.interval()], [saved.theta, saved.interval()])
        for known in ("tail", "mean"):
            assert_same(loaded.predictions[known], saved.predictions[known])
        if version == 1:  # which did not record that this is a probability
            logits = loaded.predictions["unjudged (in logits, if it is a probability)"].value
            assert_allclose(special.expit(logits), saved.predictions["unjudged"].value)

    def test_a_checkpoint_of_calibrations_by_a_sampler_resumes(self, version, path):
        folder = make.FOLDER / f"format-{version}"
        path.write_bytes((folder / "sampler.checkpoint").read_bytes())
        grown = make.calibration_study(make.normal, path, replications=8)
        assert_array_equal(grown.theta[:6], jc.load(folder / "sampler.jaxcal").theta)
        assert_same(jc.load(path), grown)


def test_a_checkpoint_from_before_sobol_draws_resumes_with_independent_ones(path):
    folder = make.FOLDER / "format-3"
    path.write_bytes((folder / "law.checkpoint").read_bytes())
    grown = make.calibration_study(stats.norm(), path, replications=8, draws="random")
    assert_array_equal(grown.theta[:6], jc.load(folder / "law.jaxcal").theta)
    assert jc.load(folder / "calibration.jaxcal", shifted).draws == "random"


def test_a_checkpoint_whose_laws_the_host_drew_is_left_and_points_to_load(path):
    content = (make.FOLDER / "format-1" / "law.checkpoint").read_bytes()
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"since jaxcal 0.1.*jc\.load"):
        make.calibration_study(stats.norm(), path, replications=8, draws="random")
    assert path.read_bytes() == content


def test_a_calibration_whose_laws_the_host_drew_keeps_those_draws(reload):
    old = jc.load(make.FOLDER / "format-1" / "calibration.jaxcal", shifted)
    draws = stats.norm().rvs(300, random_state=np.random.default_rng([0, 0, 0]))
    wanted = shifted(draws, old.theta).mean()
    for result in (old, reload(old, shifted), reload(old, shifted, inputs=stats.norm())):
        assert_allclose(result.predict(jc.contrasts.Mean()).value, wanted, rtol=1e-12)


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_calibration_keeps_the_objective_that_it_minimised(version, reload):
    old = jc.load(make.FOLDER / f"format-{version}" / "calibration.jaxcal", shifted)
    for result in (old, reload(old, shifted)):
        assert result.contrast == jc.contrasts.LogDensity()
        assert result.resolution == 0
        value = run(value_at, "float64", result._rebound_problem(), result._solution)
        assert value == pytest.approx(old._solution.value, rel=1e-9)
