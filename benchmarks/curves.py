"""Curves that people fit, each with a design, true parameters and a noise level."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Curve(NamedTuple):
    model: Callable  # model(xp, x, *theta), for xp NumPy or jax.numpy
    x: np.ndarray
    truth: tuple[float, ...]
    noise: float


def peak(xp, x, height, centre, width):
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2)


def lorentzian(x, height, centre, width):
    return height / (1 + ((x - centre) / width) ** 2)


def ramp(xp, x, knot):
    return xp.maximum(x - knot, 0)


HOURS = np.array([0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 5, 6, 8, 12, 24])
DOSES = np.geomspace(0.03, 100, 16)
line = np.linspace

CURVES = {
    "decay": Curve(
        lambda xp, t, a, k, c: a * xp.exp(-k * t) + c, line(0, 60, 30), (80, 0.07, 20), 1.5
    ),
    "two decays": Curve(
        lambda xp, t, a, k, b, q: a * xp.exp(-k * t) + b * xp.exp(-q * t),
        HOURS,
        (2.8, 2.2, 0.5, 0.2),
        0.04,
    ),
    "two lifetimes": Curve(
        lambda xp, t, a, u, b, v, c: a * xp.exp(-t / u) + b * xp.exp(-t / v) + c,
        line(0, 30, 80),
        (600, 0.8, 300, 6, 15),
        5,
    ),
    "three decays": Curve(
        lambda xp, t, a, k, b, q, c, r: (
            a * xp.exp(-k * t) + b * xp.exp(-q * t) + c * xp.exp(-r * t)
        ),
        np.geomspace(0.02, 30, 50),
        (5, 6, 3, 0.9, 1, 0.08),
        0.02,
    ),
    "absorption": Curve(
        lambda xp, t, a, k, q: a * (xp.exp(-k * t) - xp.exp(-q * t)), HOURS, (11, 0.08, 1.5), 0.5
    ),
    "saturation": Curve(
        lambda xp, t, a, k: a * (1 - xp.exp(-k * t)), line(1, 10, 8), (210, 0.5), 12
    ),
    "stretched decay": Curve(
        lambda xp, t, a, u, b: a * xp.exp(-((t / u) ** b)), line(0.5, 80, 40), (4, 18, 0.6), 0.05
    ),
    "Michaelis-Menten": Curve(
        lambda xp, s, v, k: v * s / (k + s), np.geomspace(0.02, 1.1, 12), (210, 0.06), 10
    ),
    "substrate inhibition": Curve(
        lambda xp, s, v, k, i: v * s / (k + s + s**2 / i), DOSES, (40, 1.5, 20), 0.8
    ),
    "two sites": Curve(
        lambda xp, s, a, k, b, q: a * s / (k + s) + b * s / (q + s), DOSES, (3, 0.2, 8, 15), 0.08
    ),
    "dose response": Curve(
        lambda xp, c, low, high, half, n: low + (high - low) / (1 + (half / c) ** n),
        DOSES,
        (5, 95, 3, 1.4),
        3,
    ),
    "logistic": Curve(
        lambda xp, t, a, mid, s: a / (1 + xp.exp((mid - t) / s)), line(0, 21, 12), (340, 12, 4), 6
    ),
    "Gompertz": Curve(
        lambda xp, t, a, b, k: a * xp.exp(-b * xp.exp(-k * t)), line(0, 30, 20), (60, 5, 0.2), 1.5
    ),
    "von Bertalanffy": Curve(
        lambda xp, t, a, k, t0: a * (1 - xp.exp(-k * (t - t0))), line(1, 15, 25), (90, 0.2, -0.6), 3
    ),
    "Weibull growth": Curve(
        lambda xp, t, a, b, k, n: a - b * xp.exp(-k * t**n), line(1, 20, 24), (70, 60, 0.01, 2), 1.5
    ),
    "power law": Curve(lambda xp, x, a, n, c: a * x**n + c, line(1, 50, 25), (0.3, 1.7, 12), 4),
    "Arrhenius": Curve(
        lambda xp, t, a, e: a * xp.exp(-e / t), line(280, 360, 12), (2e5, 3500), 0.15
    ),
    "rational": Curve(
        lambda xp, x, a, b, c, d: (a + b * x) / (1 + c * x + d * x**2),
        line(0, 10, 30),
        (2, 6, 0.3, 0.4),
        0.1,
    ),
    "peak": Curve(lambda xp, x, a, m, w: peak(xp, x, a, m, w), line(0, 10, 60), (5, 6, 0.8), 0.2),
    "peak on a slope": Curve(
        lambda xp, x, a, m, w, c, b: peak(xp, x, a, m, w) + c + b * x,
        line(-5, 5, 80),
        (12, -1.2, 0.6, 3, 0.4),
        0.4,
    ),
    "two peaks": Curve(
        lambda xp, x, a, m, w, b, n, v: peak(xp, x, a, m, w) + peak(xp, x, b, n, v),
        line(0, 6, 90),
        (3, 1.8, 0.5, 2, 3.6, 0.7),
        0.08,
    ),
    "two resonances": Curve(
        lambda xp, x, a, m, w, b, n, v: lorentzian(x, a, m, w) + lorentzian(x, b, n, v),
        line(-4, 6, 90),
        (4, 0.2, 0.4, 2.5, 2.1, 0.9),
        0.1,
    ),
    "log-normal pulse": Curve(
        lambda xp, t, a, m, w: peak(xp, xp.log(t), a, m, w) / t,
        line(1, 60, 40),
        (90, 2.8, 0.4),
        0.2,
    ),
    "damped wave": Curve(
        lambda xp, t, a, k, w, phase: a * xp.exp(-k * t) * xp.cos(w * t + phase),
        line(0, 8, 70),
        (3, 0.4, 2.2, 0.5),
        0.1,
    ),
    "hinge": Curve(
        lambda xp, x, a, b, knot: a + b * ramp(xp, x, knot), line(0, 10, 30), (1, 0.5, 4), 0.3
    ),
    "two hinges": Curve(
        lambda xp, x, a, b, c, k, d, q: a + b * x + c * ramp(xp, x, k) + d * ramp(xp, x, q),
        line(0, 10, 40),
        (2, 0.3, 1.5, 3, -2.5, 7),
        0.4,
    ),
    "plateau": Curve(
        lambda xp, x, a, b, top: xp.minimum(a + b * x, top), line(0, 200, 21), (3, 0.05, 8), 0.4
    ),
    "lag then rise": Curve(
        lambda xp, t, a, k, lag: a * (1 - xp.exp(-k * ramp(xp, t, lag))),
        line(0, 12, 25),
        (6, 0.5, 2.5),
        0.3,
    ),
    "tanh step": Curve(
        lambda xp, x, c, a, m, w: c + a * xp.tanh((x - m) / w),
        line(0, 20, 40),
        (10, 4, 8, 1.5),
        0.3,
    ),
    "Ricker": Curve(lambda xp, s, a, b: a * s * xp.exp(-b * s), line(20, 900, 25), (4, 0.003), 50),
}
