"""The base calibration, whose compiled program most of these tests share."""

import numpy as np
from scipy import stats

import jaxcal as jc

N = 200
GRID = (np.arange(N) + 0.5) / N
Y = 1 + 2 * stats.norm.ppf(GRID)


def location_scale(x, theta):
    return theta[0] + theta[1] * x


def calibrate(y=Y, start=(0, 1), simulator=location_scale, **options):
    return jc.calibrate(simulator, y, start, **{"inputs": stats.norm(), **options})
