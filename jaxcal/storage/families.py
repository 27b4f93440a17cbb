"""The record of a fit's family. What is read back has no code in it."""

from __future__ import annotations

from jaxcal.fitting.families.base import Family
from jaxcal.fitting.families.gaussian import Gaussian
from jaxcal.fitting.families.robust import Robust
from jaxcal.fitting.weights import Covariance, Diagonal, OfFitted, Weights
from jaxcal.storage.archive import Record


def write_family(family: Family) -> Record:
    weights = family.weights
    return {
        "known": weights.known,
        "matrix": isinstance(weights, Covariance),
        "function": weights.function is not None,
        "loss": family.loss,
        "values": weights.given,
        "group_count": family.group_count,
        "groups": family.groups,
    }


def read_family(record: Record) -> Family:
    kind = Gaussian if record["loss"] == "squares" else Robust
    return kind(_read_weights(record), record["groups"], record["group_count"], record["loss"])


def _read_weights(record: Record) -> Weights:
    if record["function"]:
        return OfFitted()
    if record["values"] is None:
        return Weights()
    kind = Covariance if record["matrix"] else Diagonal
    return kind(record["values"], record["known"])
