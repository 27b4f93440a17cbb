"""Linear least squares to the accuracy that the data allow. Runs in NumPy, with nothing to compile."""

from __future__ import annotations

import numpy as np
import scipy

from jaxcal.numerics.curvature import Root

_BLOCK = 2**16  # elements that are worked on at once, to stay in cache
_EPS = np.finfo(float).eps


def solve_linear(
    matrix: np.ndarray, y: np.ndarray, cutoff: float
) -> tuple[np.ndarray, np.ndarray, Root, np.ndarray]:
    """The solution of least scaled norm, its residuals, the root of (XᵀX)⁺, and the columns' norms."""
    with np.errstate(over="ignore", invalid="ignore"):
        gram = matrix.T @ matrix
    scale = np.sqrt(np.diag(gram))
    if not ((scale > 1e-140) & (scale < 1e140)).all():
        scale = np.array([scipy.linalg.norm(column) for column in matrix.T])
        scale[scale == 0] = 1
    else:
        values, vectors = np.linalg.eigh(gram / scale / scale[:, None])
        if values[0] > 1e-5 * values[-1]:
            basis = vectors / np.sqrt(values) / scale[:, None]
            theta = basis @ (basis.T @ (y @ matrix))
            theta += basis @ (basis.T @ ((y - matrix @ theta) @ matrix))
            return theta, y - matrix @ theta, Root(basis, np.ones(len(scale), bool)), scale  # type: ignore[arg-type]
    # Powers of two scale the columns without rounding them.
    exact = np.exp2(np.round(np.log2(scale)))
    scaled = matrix / exact
    _, values, right = np.linalg.svd(_triangle(scaled) * (exact / scale))
    determined = values > cutoff * values[0]
    basis = right.T / np.where(determined, values, 1) * (exact / scale)[:, None]
    condition = values[0] / values[determined].min(initial=1)
    theta, residuals = _refine(scaled, y, basis[:, determined], condition)
    return theta / exact, residuals, Root(basis / exact[:, None], determined), scale


def _blocks(matrix: np.ndarray) -> list[slice]:
    rows = max(_BLOCK // matrix.shape[1], 8 * matrix.shape[1])
    return [slice(begin, begin + rows) for begin in range(0, len(matrix), rows)]


def _triangle(matrix: np.ndarray) -> np.ndarray:
    """R of a QR factorisation, from those of blocks of rows."""
    parts = [np.linalg.qr(matrix[rows], mode="r") for rows in _blocks(matrix)]
    return np.asarray(np.linalg.qr(np.concatenate(parts), mode="r"))


def _refine(
    matrix: np.ndarray, y: np.ndarray, basis: np.ndarray, condition: float
) -> tuple[np.ndarray, np.ndarray]:
    """Björck's (1967) refinement of solution and residual together, with compensated sums."""
    theta = basis @ (basis.T @ (y @ matrix))
    residuals = y - matrix @ theta
    # A large problem is spared the slow sums while rounding stays far below its standard errors.
    compensate = matrix.size <= 16 * _BLOCK or condition > 1e6
    previous = np.inf
    for _ in range(20):
        if compensate:
            misfit, slope = _defects(matrix, y, theta, residuals)
        else:
            misfit = y - residuals - matrix @ theta
            slope = residuals @ matrix
        half = basis.T @ (misfit @ matrix + slope)
        step = basis @ half
        theta = theta + step
        residuals = residuals + (misfit - matrix @ step)
        size = np.abs(half).max(initial=0)
        if size > previous / 2 or (np.abs(step) <= 1e4 * _EPS * np.abs(theta)).all():
            break
        previous = size
    return theta, residuals


def _defects(
    matrix: np.ndarray, y: np.ndarray, theta: np.ndarray, residuals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`y - r - Xθ` and `Xᵀr`, as if in twice the precision."""
    misfit = np.empty_like(y)
    slopes: list[np.ndarray] = []
    for rows in _blocks(matrix):
        block, r = matrix[rows], residuals[rows]
        product, error = _exact_product(block.T, theta[:, None])
        terms = np.concatenate([[y[rows], -r], -product])
        misfit[rows] = sum(_exact_sum(terms, -error.sum(axis=0)))
        product, error = _exact_product(block, r[:, None])
        slopes.extend(_exact_sum(product, error.sum(axis=0)))
    return misfit, np.add(*_exact_sum(np.array(slopes), np.zeros_like(theta)))


def _exact_product(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rounded product and its error, by Dekker's (1971) splitting."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(a: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    stretched = a * (2**27 + 1)
    high = stretched - (stretched - a)
    return high, a - high


def _exact_sum(terms: np.ndarray, error: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pairwise sum over the first axis, and `error` plus what that sum lost."""
    while len(terms) > 1:
        half = len(terms) // 2
        a, b = terms[:half], terms[half : 2 * half]
        total = a + b
        part = total - a
        error = error + ((a - (total - part)) + (b - part)).sum(axis=0)
        terms = np.concatenate([total, terms[2 * half :]])
    return terms[0], error
