"""The density contrasts by dense sums, as a reference."""

import numpy as np
from scipy import special, stats

from jaxcal.contrasts import LogDensity


def kernel(gaps, bandwidth):
    return np.exp(-0.5 * (gaps / bandwidth) ** 2) / (bandwidth * np.sqrt(2 * np.pi))


def dense_risk(contrast, y, outputs, m=None):
    """The density contrasts, straight from their formulas. `outputs` may stand for `m` draws."""
    n, m, centre, scale = len(y), m or len(outputs), np.median(y), stats.iqr(y) / 1.349
    if contrast.smoothing == "simulation":
        bandwidth = 1.06 * scale * m**-0.2
        gaps = y[:, None] - outputs
        if isinstance(contrast, LogDensity):
            logs = special.logsumexp(stats.norm.logpdf(gaps, scale=bandwidth), axis=1)
            return np.log(m) - logs.mean()
        square = kernel(outputs[:, None] - outputs, 2**0.5 * bandwidth).mean()
        return square - 2 * kernel(gaps, bandwidth).mean()
    z, step = np.linspace(-9 * scale, 9 * scale, 500, retstep=True)
    observed, simulated = (
        kernel(
            z[:, None] - 2 * scale * np.arcsinh((v - centre) / (2 * scale)), contrast.bandwidth
        ).mean(axis=1)
        for v in (y, outputs)
    )
    if isinstance(contrast, LogDensity):
        return -step * observed @ np.log((m * simulated + n * observed) / (m + n))
    return step * np.sum((observed - simulated) ** 2)
