"""Counts, shared parameters and noisy inputs beside their peers.

Run from the project's root: python -m benchmarks.measurements [CASE ...]
"""

import jax.numpy as jnp
import numpy as np
import odrpack
import scipy
import statsmodels.api as sm
from iminuit import Minuit

import jaxcal as jc
from benchmarks.harness import Case, Peer, print_ratio, race, race_all, seconds

PIXELS = np.mgrid[:5, :5].astype(float)
SPOT_START = [90.0, 2.0, 2.0, 1.1, 8.0]
TIMES = np.linspace(0, 4, 50)


def spot(x, height, row, column, width, offset):
    return _spot(jnp, x, height, row, column, width, offset)


def _spot(xp, x, height, row, column, width, offset):
    return height * xp.exp(-((x[0] - row) ** 2 + (x[1] - column) ** 2) / (2 * width**2)) + offset


def decay(t, a, k, c):
    return a * jnp.exp(-k * t) + c


def results(fit):
    return fit.theta, fit.stderr


def spots():
    random = np.random.default_rng(0)
    truth = random.uniform([80, 1.7, 1.7, 0.9, 5], [120, 2.3, 2.3, 1.2, 15], (10**5, 5))
    ys = random.poisson(_spot(np, PIXELS, *truth.T[..., None, None]))

    def ours(**options):
        return results(jc.fit_many(spot, PIXELS, ys, SPOT_START, progress=False, **options))

    def by_minuit(y):
        def cost(theta):
            mean = _spot(np, PIXELS, *theta)
            return np.sum(mean - y * np.log(np.maximum(mean, 1e-300)))

        minuit = Minuit(cost, SPOT_START)
        minuit.errordef = Minuit.LIKELIHOOD
        return np.array(minuit.migrad().hesse().values)

    def counts():
        return ours(family=jc.families.Poisson())

    # Minuit's errors are from the observed information, so only the estimates are compared.
    loop = Peer("iminuit in a loop", lambda: ([by_minuit(y) for y in ys[:300]], None), 100, 0.003)
    race("`fit_many`: 10⁵ Poisson spots of 5 × 5", Case(counts, [loop], tolerance=0.05, repeats=3))
    ours()
    taken = np.median([[seconds(run)[0] for run in (counts, ours)] for _ in range(7)], axis=0)
    print_ratio("The same", "", taken[0], "jaxcal's least squares", taken[1], 0.5)


def decays(count):
    random = np.random.default_rng(0)
    a, c = random.uniform([1, 0], [3, 1], (count, 2)).T[..., None]
    return a * np.exp(-0.8 * TIMES) + c + random.normal(0, 0.05, (count, len(TIMES)))


def jointly(ys):
    return results(jc.fit_many(decay, TIMES, ys, [1.0, 0.5, 0.0], shared=["k"], progress=False))


def shared():
    """`fit_many`: 3,000 decays of 50 points with a shared rate."""
    ys = decays(3000)
    own = scipy.sparse.kron(scipy.sparse.eye(len(ys)), np.ones((len(TIMES), 2)))
    sparsity = scipy.sparse.hstack([own, np.ones((ys.size, 1))]).tocsr()

    def residuals(theta):
        a, c = theta[:-1].reshape(-1, 2).T[..., None]
        return (a * np.exp(-theta[-1] * TIMES) + c - ys).ravel()

    def theirs():
        start = np.append(np.tile([1.0, 0.0], len(ys)), 0.5)
        theta = scipy.optimize.least_squares(residuals, start, jac_sparsity=sparsity).x
        return np.insert(theta[:-1].reshape(-1, 2), 1, theta[-1], axis=1), None

    peer = Peer("`least_squares` with `jac_sparsity`, without errors", theirs, 5)
    return Case(lambda: jointly(ys), [peer], tolerance=0.05)


def many_shared():
    """The same with 10⁵ decays."""
    ys = decays(10**5)
    return Case(lambda: jointly(ys), [], repeats=3)


def noisy_inputs(n):
    random, true = np.random.default_rng(0), np.linspace(0, 4, n)
    y = 3 * np.exp(-0.8 * true) + 0.5 + random.normal(0, 0.05, n)
    x = true + random.normal(0, 0.05, n)
    return x, y, lambda: results(jc.fit(decay, x, y, [1.0, 0.5, 0.0], sigma=0.05, sigma_x=0.05))


def noise_in_x():
    """`fit` with `sigma_x`: n = 2 × 10⁵."""
    x, y, ours = noisy_inputs(200_000)

    def theirs():
        found = odrpack.odr_fit(
            lambda t, p: p[0] * np.exp(-p[1] * t) + p[2],
            x,
            y,
            [1.0, 0.5, 0.0],
            weight_x=400.0,
            weight_y=400.0,
        )
        return found.beta, np.sqrt(np.diag(found.cov_beta))

    return Case(ours, [Peer("odrpack", theirs, 2)], tolerance=0.05, repeats=3)


def more_noise_in_x():
    """The same with n = 2 × 10⁶."""
    return Case(noisy_inputs(2_000_000)[2], [], repeats=3)


def dependent():
    for n in (10**5, 10**6):
        random = np.random.default_rng(0)
        design, labels = np.c_[np.ones(n), random.normal(size=(n, 3))], np.arange(n) // 100
        y = scipy.signal.lfilter([1], [1, -0.5], random.normal(size=n))
        cases = {
            '`errors="sandwich"`': ({"errors": "sandwich"}, "HC3", {}),
            "`clusters`": ({"clusters": labels}, "cluster", {"groups": labels}),
            '`errors="serial"`': ({"errors": "serial"}, "HAC", {"maxlags": round(n ** (1 / 3))}),
        }
        for name, (options, kind, keywords) in cases.items():

            def theirs(design=design, y=y, kind=kind, keywords=keywords):
                fit = sm.OLS(y, design).fit(cov_type=kind, cov_kwds=keywords)
                return fit.params, fit.bse

            def ours(design=design, y=y, options=options):
                return results(jc.fit_linear(design, y, **options))

            peers = [Peer(f"statsmodels, {kind}", theirs, 2)]
            race(f"`fit_linear`, {name}, {n:,} × 4", Case(ours, peers, tolerance=0.1, repeats=3))
        ar1 = Case(lambda: ours(options={"correlation": "ar1"}), [], repeats=3)
        race(f'`fit_linear`, `correlation="ar1"`, {n:,} × 4', ar1)


def inverse():
    """`invert`: 10⁵ readings."""
    fit = jc.fit(decay, TIMES, decays(1)[0], [1.0, 0.5, 0.0])
    readings = np.linspace(fit.fitted[-2], fit.fitted[1], 10**5)

    def ours():
        found = fit.invert(readings)
        return found.value, found.stderr

    return Case(ours, [], repeats=3)


if __name__ == "__main__":
    race_all([spots, shared, many_shared, noise_in_x, more_noise_in_x, dependent, inverse])
