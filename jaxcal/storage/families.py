"""The record of a fit's family. What is read back has no code in it."""

from __future__ import annotations

from jaxcal import families
from jaxcal.fitting.censoring import Censoring
from jaxcal.fitting.families.autoregressive import Autoregressive
from jaxcal.fitting.families.base import Family
from jaxcal.fitting.families.custom import Custom
from jaxcal.fitting.families.law import Law
from jaxcal.fitting.read_family import family_kind
from jaxcal.fitting.weights import Covariance, Weights
from jaxcal.runtime.fingerprint import ABSENT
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
        "law": _write_law(family.law),
        "censoring": family.censoring and family.censoring._asdict(),
        "correlation": "ar1" if isinstance(family, Autoregressive) else None,
    }


def read_family(record: Record, has_prior: bool) -> Family:
    censoring = record["censoring"] and Censoring(**record["censoring"])
    weights = (Covariance if record["matrix"] else Weights)(
        record["values"], record["known"], ABSENT if record["function"] else None
    )
    groups, loss = (record["groups"], record["group_count"]), record["loss"]
    law = record["law"] and _read_law(record["law"])
    kind = family_kind(loss, censoring, record["correlation"])
    return kind(weights, *groups, loss, has_prior, law, censoring)


def _write_law(law: Law | None) -> Record | None:
    if law is None:
        return None
    return {"kind": "code", "label": law.name} if law.code else {"kind": law.name, **law.arrays()}


def _read_law(record: Record) -> Law:
    if record["kind"] == "code":
        return Custom(label=record["label"])
    kinds = {name: getattr(families, name) for name in families.__all__}
    return kinds[record["kind"]](**{name: part for name, part in record.items() if name != "kind"})
