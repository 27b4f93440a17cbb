"""NIST's Statistical Reference Datasets: the files' contents, and their models."""

import re
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


class Reference(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    theta: np.ndarray
    stderr: np.ndarray
    starts: np.ndarray


def models(xp=jnp):
    """The nonlinear models, written with the array module `xp`."""
    exp, pi = xp.exp, np.pi

    def saturation(x, b):
        return b[0] * (1 - exp(-b[1] * x))

    def chwirut(x, b):
        return exp(-b[0] * x) / (b[1] + b[2] * x)

    def gauss(x, b):
        peaks = (b[i] * exp(-((x - b[i + 1]) ** 2) / b[i + 2] ** 2) for i in (2, 5))
        return b[0] * exp(-b[1] * x) + sum(peaks)

    def lanczos(x, b):
        return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))

    def rational(x, b):
        degree = len(b) // 2
        above = sum(b[i] * x**i for i in range(degree + 1))
        return above / (1 + sum(b[degree + i] * x**i for i in range(1, degree + 1)))

    def enso(x, b):
        cycles = ((12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8]))
        return b[0] + sum(
            c * xp.cos(2 * pi * x / t) + s * xp.sin(2 * pi * x / t) for t, c, s in cycles
        )

    return {
        "Bennett5": lambda x, b: b[0] * (b[1] + x) ** (-1 / b[2]),
        "BoxBOD": saturation,
        "Chwirut1": chwirut,
        "Chwirut2": chwirut,
        "DanWood": lambda x, b: b[0] * x ** b[1],
        "ENSO": enso,
        "Eckerle4": lambda x, b: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
        "Gauss1": gauss,
        "Gauss2": gauss,
        "Gauss3": gauss,
        "Hahn1": rational,
        "Kirby2": rational,
        "Lanczos1": lanczos,
        "Lanczos2": lanczos,
        "Lanczos3": lanczos,
        "MGH09": lambda x, b: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
        "MGH10": lambda x, b: b[0] * exp(b[1] / (x + b[2])),
        "MGH17": lambda x, b: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
        "Misra1a": saturation,
        "Misra1b": lambda x, b: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
        "Misra1c": lambda x, b: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
        "Misra1d": lambda x, b: b[0] * b[1] * x / (1 + b[1] * x),
        "Nelson": lambda x, b: b[0] - b[1] * x[:, 0] * exp(-b[2] * x[:, 1]),
        "Rat42": lambda x, b: b[0] / (1 + exp(b[1] - b[2] * x)),
        "Rat43": lambda x, b: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
        "Roszman1": lambda x, b: b[0] - b[1] * x - xp.arctan(b[2] / (x - b[3])) / pi,
        "Thurber": rational,
    }


LINEAR = ["Filip", "Longley", "NoInt1", "NoInt2", "Norris", "Pontius"]
LINEAR += [f"Wampler{i}" for i in range(1, 6)]


def nonlinear(name):
    rows, table = _read(DATA / "nist" / "nonlinear" / f"{name}.dat", r"b\d+ +=")
    y = np.log(table[:, 0]) if name == "Nelson" else table[:, 0]
    return Reference(table[:, 1:].squeeze(), y, rows[:, 2], rows[:, 3], rows[:, :2].T)


def linear(name):
    """As `nonlinear`, with the design matrix for `x`."""
    rows, table = _read(DATA / "nist" / "linear" / f"{name}.dat", r"B\d+ +(?=[-\d])")
    x = table[:, 1:]
    if name == "Longley":
        x = np.column_stack([np.ones(len(x)), x])
    elif len(rows) > 1:
        x = x ** np.arange(len(rows))
    return Reference(x, table[:, 0], rows[:, 0], rows[:, 1], np.empty(0))


def digits(value, certified):
    """The number of correct digits in the worst element."""
    error = np.abs(value - certified) / np.where(certified == 0, 1, np.abs(certified))
    return float(-np.log10(np.maximum(np.nan_to_num(error, nan=1.0).max(), 1e-16)))


def _read(path, label):
    lines = path.read_text().splitlines()
    rows = [re.sub(label, "", line).split() for line in lines[:60] if re.match(r" +" + label, line)]
    return np.array(rows, float), np.loadtxt(lines[60:])
