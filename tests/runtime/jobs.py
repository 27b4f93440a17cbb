"""Work that the tests run in other processes: `python -m tests.runtime.jobs JOB FOLDER ...`."""

import os
import signal
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxcal as jc
from jaxcal.storage.archive import write_archive
from jaxcal.storage.checkpoint import Checkpoint
from tests.archives import read_archive
from tests.compiler import collect_garbage_rarely, compile_quickly

X = np.linspace(0, 4, 25)
TRUTH = {"a": 2.5, "k": 1.3}
SAMPLE = 1 + 2 * stats.norm.ppf((np.arange(101) + 0.5) / 101)
M = 35_003  # five blocks, the last one short
LONG = 40_003  # several segments of a study, on one device or on two
SLOPES = np.linspace(1, 2, 130)
MOMENTS = jc.contrasts.Moments(lambda y: jnp.array([y, y**2]))


def decay(x, p):
    return p["a"] * jnp.exp(-p["k"] * x)


def shifted(x, p):
    return p[0] + p[1] * x


def normal(key, size):
    return jax.random.normal(key, (size,))


def study(model=decay, truth=TRUTH, **options):
    return jc.study_fit(model, X, truth, **{"replications": LONG, "noise": 0.05, **options})


def table(result):
    """Estimates and errors, with any batch on the first axis."""
    return np.stack(jax.tree.leaves((result.theta, result.stderr)), axis=-1)


def fits(folder):
    noise = np.random.default_rng(0).normal(size=(37, len(X)))
    ys = 2.5 * np.exp(-1.3 * X) + 0.05 * noise
    ys[30] *= 1e6  # which is tried again, with care
    mesh = jax.make_mesh((jax.local_device_count(),), ("rows",), devices=jax.local_devices())
    sharded = jax.device_put(ys[:36], jax.NamedSharding(mesh, jax.P("rows")))
    start = {"a": 1.0, "k": 1.0}
    ones = jax.device_put(np.ones(5000, np.float32), jax.local_devices()[-1])

    def tied(x, p):
        """It reads an array that is committed to one device."""
        return decay(x, p) * jax.jit(lambda: ones.mean())()

    return {
        "fit_many": table(jc.fit_many(tied, X, ys, start)),
        "sharded": table(jc.fit_many(tied, X, sharded, start)),
    }


def described(name, result):
    mean = result.predict(jc.contrasts.Mean())
    width = getattr(result._simulation.draws.plan.mesh, "size", 1)
    return {name: table(result), f"{name}_predict": [mean.value, mean.stderr], "width": width}


def by_sampler(folder):
    result = jc.calibrate(shifted, SAMPLE, [0.0, 1.0], inputs=normal, m=M, contrast=MOMENTS)
    # These two gather the draws from the devices.
    resampled = result.predict(jc.contrasts.Mean(), method="bootstrap", replications=100)
    return described("sampler", result) | {
        "profile": jax.tree.leaves(result.interval(method="profile")),
        "bootstrap": [resampled.low, resampled.high],
    }


def by_law(folder):
    result = jc.calibrate(shifted, SAMPLE, [0.0, 1.0], inputs=stats.norm(), m=M)
    result.save(folder / "calibration.jaxcal")
    risk = jc.load(folder / "calibration.jaxcal", shifted).risk()
    return described("law", result) | {"reloaded_risk": risk}


def calibration_study(folder):
    found = jc.study_calibration(
        shifted, [1.0, 2.0], n=50, replications=5, inputs=stats.norm(), m=999, contrast=MOMENTS
    )
    return {"study_calibration": table(found)}


def stacks(folder):
    """Batches that call LAPACK on many matrices: in the model, and for the noise groups."""
    x = np.linspace(1, 2, 400)

    def solved(x, slope):
        matrices = (jnp.eye(12) + jnp.tri(12, k=-1)) / (slope * x)[:, None, None]
        return jnp.linalg.solve(matrices, jnp.ones((len(x), 12, 1)))[:, 0, 0]

    slopes = jc.fit_many(solved, x, SLOPES[:, None] * x, 1.5).theta
    grouped = study(replications=5000, noise_groups=np.arange(25) % 2)
    return {"slopes": slopes, "converged": grouped.converged}


def each_kind(folder):
    """One job for each way of dividing work among devices: by fits, replications and draws."""
    resumed = study(checkpoint=folder / "study.jaxcal")
    return fits(folder) | by_sampler(folder) | {"study_fit": table(resumed)}


def everything(folder):
    return each_kind(folder) | by_law(folder) | calibration_study(folder)


def shorten(path, done):
    """Leave a checkpoint as if its study had stopped after `done` replications."""
    header, arrays = read_archive(path)
    kept = {name: array[:done] if ".rows." in name else array for name, array in arrays.items()}
    write_archive(path, header, kept)


def killed(folder):
    """Die without warning, as soon as a second chunk is on disk."""
    append = Checkpoint.append

    def append_and_die(self, labels, begin, cell):
        append(self, labels, begin, cell)
        if begin:
            os.kill(os.getpid(), signal.SIGKILL)

    Checkpoint.append = append_and_die
    study(checkpoint=folder / "study.jaxcal")


if __name__ == "__main__":
    collect_garbage_rarely()
    job, folder, *cluster = sys.argv[1:]
    if job in ("each_kind", "everything"):  # these run little, so compiling is all their cost
        compile_quickly()
    if cluster:
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(cluster[1]),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
        )
    np.savez(Path(folder) / "found.npz", **globals()[job](Path(folder)))
