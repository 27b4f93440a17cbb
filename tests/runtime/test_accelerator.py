"""The accelerator's layout, on whatever device there is."""

import collections
import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxcal as jc
from jaxcal.numerics import layout
from jaxcal.runtime import batches, chunks, devices, programs
from jaxcal.runtime.columns import Column
from tests.base_fit import START, X, Y, decay, numpy_decay

pytestmark = [
    pytest.mark.filterwarnings("ignore::jaxcal.JaxcalWarning"),
]

# Room for 256 of these fits at a time, and so for 16 retries.
SMALL_CARD = dataclasses.replace(layout.ACCELERATOR, least_work=0, fill=2**16)
YS = Y * np.linspace(1, 2, 700)[:, None] + 0.01 * np.random.default_rng(0).normal(size=(700, 25))
HARD = YS.copy()
HARD[5:300:7] = numpy_decay(X, 300, 0.01, -299) + 1e-4 * np.sin(9 * X)  # slow
HARD[6], HARD[400], HARD[699] = 1e6 * Y, np.nan, 1.0  # needs care; fails; has faded


def on(chosen, function, *arguments, **options):
    with layout.using(chosen):
        return function(*arguments, **options)


def fit_many(ys, chosen=SMALL_CARD, **options):
    return on(chosen, jc.fit_many, decay, X, ys, START, **options)


def assert_agree(found, wanted, share=1e-6):
    """To a `share` of a standard error."""
    assert_array_equal(found.status, wanted.status)
    assert_allclose(found.stderr, wanted.stderr, rtol=100 * share, atol=1e-12)
    known = np.isfinite(wanted.stderr)
    gaps = np.abs(found.theta - wanted.theta)[known]
    assert (gaps <= share * wanted.stderr[known] + 1e-12).all()


@pytest.fixture
def traffic(monkeypatch):
    """Counts of launches, and the sizes of what is sent and of the columns that are fetched."""
    seen = collections.defaultdict(list)

    def watch(owner, name, note):
        original = getattr(owner, name)

        def watched(self, *arguments, **options):
            seen[name].append(note(self, *arguments))
            return original(self, *arguments, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(programs.Call, "launch", lambda call: call)
    watch(devices.Site, "place", lambda site, tree, dtype: jax.tree.leaves(tree))
    watch(Column, "_fetch", len)
    return seen


def test_fits_with_every_kind_of_retry_equal_the_cpus(traffic, monkeypatch):
    monkeypatch.setattr(batches, "_FIRST_STEPS", 5)  # so that many are slow
    found, wanted = fit_many(HARD), fit_many(HARD, layout.CPU)
    solves = [c.function.program for c in traffic["launch"] if c.site.layout is SMALL_CARD]
    widths = {(s.shape.size, s.with_fallbacks) for s in solves if isinstance(s, chunks.Solve)}
    assert widths == {(256, False), (16, False), (16, True)}
    assert found.steps[5] > 16 and np.isinf(found.stderr[699, 1])
    assert_agree(found, wanted, 1e-4)
    assert_array_equal(found.status == jc.Status.BAD_DATA, np.arange(700) == 400)


def test_results_are_fetched_when_read_and_are_numpy_doubles(traffic):
    fits = fit_many(YS)
    assert len(fits) == 700 and fits[300].converged
    assert not traffic["_fetch"]
    assert type(fits.stderr) is np.ndarray and fits.stderr.dtype == np.float64
    assert traffic["_fetch"] == [700]


def test_device_arrays_stay_there_and_host_arrays_go_as_they_are(traffic):
    single = YS.astype(np.float32)
    own = {"x": np.tile(X, (700, 1)), "start": np.tile(START, (700, 1)), "sigma": 0 * YS + 0.01}
    own = {name: np.float32(array) for name, array in own.items()}

    def sent(ys, x, start, sigma):
        traffic.clear()
        fits = on(SMALL_CARD, jc.fit_many, decay, x, ys, start, sigma=sigma, per_fit=list(own))
        leaves = [leaf for leaves in traffic["place"] for leaf in leaves if len(leaf.shape) > 1]
        return fits, {(type(leaf) is np.ndarray, leaf.dtype.name) for leaf in leaves}

    wanted, kinds = sent(single, **own)
    assert (True, "float32") in kinds
    found, kinds = sent(jnp.array(single), **jax.tree.map(jnp.array, own))
    assert not any(from_host for from_host, _ in kinds)
    assert_agree(found, wanted)
    assert_allclose(found[699].fitted, wanted[699].fitted)
    assert_allclose(found.derive(jnp.prod).stderr, wanted.derive(jnp.prod).stderr, rtol=1e-7)


def study(replications, chosen, **options):
    def simulator(x, a, b):
        return a * x["load"] + b * x["noise"]

    return on(
        chosen,
        jc.study_calibration,
        simulator,
        [2.0, 0.5],
        n=60,
        m=2500,
        inputs={"noise": stats.logistic()},
        conditions={"load": 1.0 + np.arange(60) % 3},
        replications=replications,
        **options,
    )


def test_calibrations_run_side_by_side_in_one_launch_and_equal_the_cpus(traffic):
    card = dataclasses.replace(SMALL_CARD, fill=2**24)
    counts = []
    for replications in (15, 16):
        traffic.clear()
        found = study(replications, card)
        counts.append([len(traffic["launch"]), len(traffic["place"])])
    assert counts == [[1, 2]] * 2  # what all share, and the replications' numbers
    (call,) = traffic["launch"]
    assert call.function.program.shape == (16, 16)
    assert_no_callback(calls_for_cuda(call))
    assert_agree(found, study(16, layout.CPU))


def test_launches_and_transfers_do_not_grow_within_a_chunk(traffic):
    def counts(replications):
        traffic.clear()
        on(
            SMALL_CARD,
            jc.study_fit,
            decay,
            X,
            [2.5, 1.3, 0.5],
            noise=0.02,
            replications=replications,
        )
        return len(traffic["launch"]), len(traffic["place"])

    assert counts(225) == counts(256) == (1, 2)
    assert counts(3 * 256) == (3, 4)


def exported_calls(function, *arguments):
    """The libraries and callbacks that a jitted function would call on a CUDA device."""
    text = jax.export.export(function, platforms=["cuda"])(*arguments).mlir_module()
    return set(re.findall(r"custom_call @(\w+)", text))


def assert_no_callback(calls):
    assert not [name for name in calls if "callback" in name]


def calls_for_cuda(call):
    def flat(*leaves):
        return jax.tree.leaves(call.function(*jax.tree.unflatten(call.structure, leaves)))

    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in call.leaves]
    with jax.enable_x64(), layout.using(SMALL_CARD):
        return exported_calls(jax.jit(flat), *shapes)


def test_small_fits_lower_for_cuda_without_any_library_or_callback(traffic):
    fit_many(YS)
    assert not calls_for_cuda(traffic["launch"][0])


def test_a_large_calibration_and_its_gradient_lower_for_cuda_without_callbacks(monkeypatch):
    class Lowered(Exception):
        pass

    def lower(call):
        assert_no_callback(calls_for_cuda(call))
        assert max(leaf.size for leaf in call.leaves) < 10**4  # no draw comes from the host
        raise Lowered

    options = {"inputs": stats.gamma(3), "m": 10**8}
    monkeypatch.setattr(programs.Call, "launch", lower)
    with layout.using(layout.ACCELERATOR):
        with pytest.raises(Lowered):
            jc.calibrate(lambda x, t: t * x, Y, 1.0, **options)
        gradient = jax.jit(jax.value_and_grad(jc.objective(lambda x, t: t * x, Y, **options)))
        assert_no_callback(exported_calls(gradient, 1.0))


def test_profiles_and_bootstraps_equal_the_cpus():
    def intervals():
        fit = jc.fit(decay, X, Y, START)
        derived = fit.derive(jnp.prod, method="bootstrap", replications=200)
        return [*fit.interval(method="profile"), [derived.low, derived.high, derived.value]]

    assert_allclose(on(SMALL_CARD, intervals), on(layout.CPU, intervals), rtol=1e-8)


def test_a_calibrations_bootstrap_does_not_depend_on_its_blocks():
    def interval():
        options = {"inputs": stats.expon(), "m": 9001, "contrast": jc.contrasts.Mean()}
        cal = jc.calibrate(lambda x, t: t * x, Y, 1.0, **options)
        return cal.interval(method="bootstrap", replications=40)

    card = dataclasses.replace(SMALL_CARD, fill=2**22)
    assert_allclose(on(card, interval), on(layout.CPU, interval), rtol=1e-9)


def test_small_work_runs_on_the_cpu_unless_the_user_placed_it():
    with layout.using(layout.ACCELERATOR):
        small, large = devices.site_for(64 * 5), devices.site_for(10**7)
        with jax.default_device(jax.devices()[0]):
            placed = devices.site_for(64 * 5)
    assert (small.layout, small.device.platform) == (layout.CPU, "cpu")
    assert large[:2] == placed[:2] == (layout.ACCELERATOR, jax.devices()[0])


def test_a_chunk_that_needs_more_than_the_budget_is_made_smaller(monkeypatch, traffic):
    wanted = fit_many(YS)
    needed = traffic["launch"][0].program().memory
    traffic.clear()
    monkeypatch.setattr("jaxcal.runtime.chunking._LIVE_COPIES", 1e-3)  # a guess that is far too low
    found = fit_many(YS, dataclasses.replace(SMALL_CARD, memory=needed // 2))
    assert {call.function.program.shape.size for call in traffic["launch"]} == {64}
    assert_agree(found, wanted)


def test_running_out_of_memory_gives_smaller_chunks_or_a_clear_error(monkeypatch):
    wanted, launch, launched = fit_many(YS), programs._Program.launch, []

    def short_of_memory(room):
        def limited(program, leaves):
            launched.append(leaves)
            if len(launched) > 1 and max(len(leaf) for leaf in leaves if leaf.ndim > 1) > room:
                raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
            return launch(program, leaves)

        return limited

    monkeypatch.setattr(programs._Program, "launch", short_of_memory(100))
    assert_agree(fit_many(YS), wanted)
    monkeypatch.setattr(programs._Program, "launch", short_of_memory(0))
    monkeypatch.setattr(batches.Chunking, "smaller", lambda self: None)
    with pytest.raises(MemoryError, match=r"device ran out of memory.*float32"):
        fit_many(YS)


def test_a_real_failure_to_allocate_raises_and_does_not_hang():
    def huge(x):
        return jnp.sort(x[:, None, None] * x[:, None] + x).sum(axis=0)[0]

    with pytest.raises(MemoryError, match="ran out of memory"):
        programs.run(huge, "float64", np.ones(2**15))
