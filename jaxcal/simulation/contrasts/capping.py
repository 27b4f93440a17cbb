"""Matching censored data: the simulation is capped where the data are."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from jaxcal.numerics.namespace import PyTree, vmap
from jaxcal.runtime.fingerprint import KeyedCode
from jaxcal.simulation.contrasts import rounding
from jaxcal.simulation.contrasts.density import Density
from jaxcal.simulation.contrasts.protocol import Caps, Matcher, Sample, Summary


def match(keyed: KeyedCode, sample: Sample) -> Matcher:
    """The contrast's matcher, which allows for any censoring and rounding of the sample."""
    contrast = keyed.code
    if sample.caps is None or not contrast.reads_tails:
        return rounding.match(contrast, sample)
    if not isinstance(contrast, Density):  # whose warps need a spread, even in a censored group
        sample = sample._replace(pilot=vmap(Caps.clip)(sample.caps, sample.pilot))
    return capped(rounding.match(contrast, sample), sample)


def capped(matcher: Matcher, sample: Sample) -> Matcher:
    if sample.caps is None:
        return matcher
    return matcher.through(_Capped(matcher.summary, sample.caps))


class _Capped(Summary):
    def __init__(self, inner: Summary, caps: Caps) -> None:
        self.inner, self.logarithmic = inner, inner.logarithmic
        self.frames = inner.frames, caps

    def summarise(self, frame: PyTree, outputs: Array, weights: Array) -> Array:
        own, caps = frame
        return self.inner.summarise(own, caps.clip(outputs), weights)

    def linearise(
        self, frame: PyTree, outputs: Array, columns: Array, weights: Array
    ) -> tuple[Array, Array]:
        own, caps = frame
        columns = jnp.where(caps.holds(outputs), columns, 0)
        return self.inner.linearise(own, caps.clip(outputs), columns, weights)

    def parts(self, frame: PyTree, cotangents: Array, outputs: Array) -> Array:
        own, caps = frame
        return self.inner.parts(own, cotangents, caps.clip(outputs))
