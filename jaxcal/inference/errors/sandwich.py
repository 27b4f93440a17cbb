"""Errors that hold under uneven noise."""

from __future__ import annotations

from jax import Array

from jaxcal.inference.errors.base import Errors, Scores, Variance, multiplicities


class Sandwich(Errors):
    """HC3: `Σ s sᵀ / (1 − h)²`, for scores `s` and leverages `h` (MacKinnon and White, 1985)."""

    name = "sandwich"

    def variance(self, scores: Scores) -> Variance:
        inflated = scores.values / (1 - scores.leverage)
        return Variance(inflated @ inflated.T, scores.used.sum() - scores.rank)

    def resample(self, key: Array, n: int) -> tuple[Array, Errors]:
        return multiplicities(key, n), self
