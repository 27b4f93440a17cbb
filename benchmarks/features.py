"""Other features, beside what users would do instead: `python -m benchmarks.features [CASE ...]`."""

import diffrax
import jax.numpy as jnp
import lmfit
import numpy as np
import optax
from scipy import integrate, optimize, stats

import jaxcal as jc
from benchmarks import peaks
from benchmarks.harness import Case, Peer, in_new_process, print_ratio, race, race_all
from benchmarks.simulators import KNOWN, LEVELS
from jaxcal.contrasts import Exceedance, L2Density, LogDensity, Moments, Quantile

SIZES = (100, 100_000)


def estimates(result):
    return result.theta, result.stderr


def by_curve_fit(model, x, y, start, **options):
    theta, cov = optimize.curve_fit(
        lambda x, *theta: model(x, np.array(theta), np).ravel(), x, y.ravel(), start, **options
    )
    return theta, np.sqrt(np.diag(cov))


def against_curve_fit(title, model, x, truth, start, noise=0.05):
    curve = model(x, np.array(truth), np)
    y = curve + noise * np.random.default_rng(0).normal(size=curve.shape)
    peer = Peer("`curve_fit`", lambda: by_curve_fit(model, x, y, start), 1)
    race(
        title,
        Case(
            lambda: estimates(jc.fit(lambda x, theta: model(x, theta, jnp), x, y, start)),
            [peer],
            0.05,
            3,
        ),
    )


def bounds():
    for n in SIZES:
        x, (y,) = peaks.data(1, n)
        box = optimize.Bounds([0, -1, 0.1, 0], [9, 1, 1.0, 9])
        peer = Peer("`curve_fit`", lambda x=x, y=y, box=box: peaks.by_scipy(x, y, bounds=box), 1)
        race(
            f"Bounds, n = {n:,}",
            Case(lambda x=x, y=y, box=box: peaks.by_jaxcal(x, y, bounds=box), [peer], 0.05),
        )


def robust():
    for n in SIZES:
        x, (y,) = peaks.data(1, n)
        y[::20] += 2

        def theirs(x=x, y=y):
            # SciPy is told the scale that jaxcal has to estimate.
            return peaks.by_scipy(x, y, method="trf", loss="huber", f_scale=1.345 * 0.107)[0], None

        race(
            f"Huber loss, n = {n:,}",
            Case(
                lambda x=x, y=y: peaks.by_jaxcal(x, y, loss="huber"),
                [Peer("`curve_fit`", theirs, 1)],
                0.5,
            ),
        )


def covariance():
    for n in (100, 2000):
        x, (y,) = peaks.data(1, n)
        cov = 0.01 * 0.5 ** np.abs(np.arange(n)[:, None] - np.arange(n))
        peer = Peer(
            "`curve_fit`",
            lambda x=x, y=y, cov=cov: peaks.by_scipy(x, y, sigma=cov, absolute_sigma=True),
            1,
        )
        race(
            f"Full covariance, n = {n:,}",
            Case(lambda x=x, y=y, cov=cov: peaks.by_jaxcal(x, y, sigma=cov), [peer]),
        )


def parameters():
    def lines(x, theta, xp):
        height, centre = theta.reshape(2, -1, 1)
        return xp.sum(height / (1 + ((x - centre) / 0.2) ** 2), axis=0)

    for p in (20, 200):
        truth = np.concatenate([np.linspace(1, 2, p // 2), np.arange(p // 2) + 0.55])
        start = np.concatenate([np.ones(p // 2), np.arange(p // 2) + 0.5])
        against_curve_fit(
            f"{p} parameters, n = 2,000", lines, np.linspace(0, p / 2, 2000), truth, start
        )


def outputs():
    def chain(t, theta, xp):
        first = xp.exp(-theta[0] * t)
        second = theta[0] / (theta[1] - theta[0]) * (first - xp.exp(-theta[1] * t))
        return theta[2] * xp.stack([first, second, 1 - first - second], axis=1)

    for n in SIZES:
        against_curve_fit(
            f"Three outputs, n = {n:,}", chain, np.linspace(0, 8, n), [1.2, 0.4, 3], [1, 0.5, 2]
        )


def ode():
    def rates(t, z, theta):
        return [theta[0] * z[0] - theta[1] * z[0] * z[1], theta[2] * z[0] * z[1] - theta[3] * z[1]]

    def populations(t, theta, xp):
        if xp is np:
            return integrate.odeint(rates, [2, 1], t, (theta,), rtol=1e-8, atol=1e-8, tfirst=True)
        return diffrax.diffeqsolve(
            diffrax.ODETerm(lambda *state: jnp.array(rates(*state))),
            diffrax.Tsit5(),
            0,
            10,
            None,
            jnp.array([2.0, 1.0]),
            theta,
            saveat=diffrax.SaveAt(ts=t),
            stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
            adjoint=diffrax.ForwardMode(),
            throw=False,
        ).ys

    against_curve_fit(
        "Predator and prey, an ODE",
        populations,
        np.linspace(0, 10, 50),
        [1.1, 0.9, 0.5, 0.8],
        [1, 1, 0.6, 0.9],
    )


def batches():
    def dose(x, theta, xp):
        return theta[0] / (1 + (theta[1] / x) ** theta[2])

    def ring(t, theta, xp):
        return theta[0] * xp.exp(-theta[1] * t) * xp.sin(theta[2] * t + theta[3])

    def spot(pixels, theta, xp):
        squares = (pixels[0] - theta[1]) ** 2 + (pixels[1] - theta[2]) ** 2
        return theta[0] * xp.exp(-squares / (2 * theta[3] ** 2)) + theta[4]

    for title, model, x, truth in (
        ("Hill curves of 40 points", dose, np.geomspace(0.01, 100, 40), [2, 1.5, 1.3]),
        ("damped sines of 200 points", ring, np.linspace(0, 5, 200), [2, 0.3, 3, 0.5]),
        ("spots of 5 × 5 pixels", spot, np.mgrid[:5.0, :5.0].reshape(2, -1), [5, 2.1, 1.8, 1, 0.5]),
    ):
        curve, start = model(x, np.array(truth), np), 0.9 * np.array(truth)
        ys = curve + 0.05 * np.random.default_rng(0).normal(size=(50_000, len(curve)))

        def ours(model=model, x=x, ys=ys, start=start):
            return estimates(
                jc.fit_many(lambda x, theta: model(x, theta, jnp), x, ys, start, progress=False)
            )

        def loop(model=model, x=x, ys=ys, start=start):
            return np.swapaxes([by_curve_fit(model, x, y, start) for y in ys[:1000]], 0, 1)

        peer = Peer("`curve_fit` in a loop", loop, 1, 0.02)
        race(f"`fit_many`: 50,000 {title}", Case(ours, [peer], 0.05))


def predict():
    x, (y,) = peaks.data(1)
    fit = jc.fit(peaks.peak, x, y, peaks.START)
    theirs = lmfit.Model(peaks.numpy_peak).fit(
        y, x=x, **dict(zip(fit.names, peaks.START, strict=True))
    )
    for n in SIZES:
        grid = np.linspace(-5, 5, n)

        def ours(grid=grid):
            band = fit.predict(grid)
            return band.high, band.stderr

        peer = Peer(
            "lmfit",
            lambda grid=grid: (
                theirs.eval(x=grid) + theirs.eval_uncertainty(x=grid, sigma=0.95),
                None,
            ),
            1,
        )
        race(f"`predict`, {n:,} points", Case(ours, [peer], 0.05))


def contrasts():
    known = KNOWN["lognormal"]
    y = np.exp(0.3 + 0.8 * np.random.default_rng(0).normal(size=1000))
    for contrast in (
        LogDensity(),
        L2Density(),
        LogDensity(smoothing="simulation"),
        L2Density(smoothing="simulation"),
        Quantile(LEVELS[::2]),
        Exceedance([0.7, 1.3, 2.6]),
        Moments(lambda y: jnp.array([y, jnp.sqrt(y)])),
    ):
        for m in (10**5, 10**6):

            def ours(contrast=contrast, m=m):
                return estimates(
                    jc.calibrate(
                        known.simulator,
                        y,
                        [0, 1],
                        inputs=stats.norm(),
                        m=m,
                        contrast=contrast,
                        progress=False,
                    )
                )

            race(f"`{contrast!r}`, n = 1,000, m = {m:,}", Case(ours, [], repeats=3))


def studies():
    known = KNOWN["lognormal"]
    for n, m, count in ((100, 2000, 1000), (1000, 100_000, 100)):

        def ours(n=n, m=m, count=count):
            options = {"inputs": known.law, "replications": count, "progress": False}
            return estimates(
                jc.study_calibration(known.simulator, known.truth, n=n, m=m, **options)
            )

        race(f"A study of {count:,} replications, n = {n:,}, m = {m:,}", Case(ours, [], repeats=3))


def optimizer():
    random, d = np.random.default_rng(0), 100
    y = random.normal(np.linspace(-1, 1, d), np.linspace(0.5, 2, d), (1000, d))
    options = {"inputs": random.normal(size=(10_000, d)), "progress": False}
    options["contrast"] = Moments(lambda y: jnp.concatenate([y, y**2]))
    start = np.array([np.zeros(d), np.ones(d)])
    for name, chosen in (("Gauss–Newton", None), ("`optax.lbfgs()`", optax.lbfgs())):

        def ours(chosen=chosen):
            return estimates(
                jc.calibrate(lambda x, t: t[0] + t[1] * x, y, start, optimizer=chosen, **options)
            )

        race(f"200 parameters, 100 outputs, m = 10,000, {name}", Case(ours, [], repeats=1))


def importing():
    ours, theirs = (
        min(in_new_process("math", f"import {name}") for _ in range(3))
        for name in ("jaxcal", "lmfit")
    )
    print_ratio("`import`", "", ours, "lmfit", theirs, 1)


if __name__ == "__main__":
    race_all(
        [
            bounds,
            robust,
            covariance,
            parameters,
            outputs,
            ode,
            batches,
            predict,
            contrasts,
            studies,
            optimizer,
            importing,
        ]
    )
