"""Bringing the records of earlier formats up to today's."""

from __future__ import annotations

from typing import Any

from jaxcal.core.new_inputs import NO_LABELS
from jaxcal.core.solution import standard_errors
from jaxcal.simulation.sampling.design import SIMPLE
from jaxcal.storage.archive import Record
from jaxcal.storage.problems import FIT_SOLUTION, write_sampling


def migrated(header: dict[str, Any], record: Record) -> Record:
    for step in (_to_version_2, _to_version_3, _to_version_4)[header["version"] - 1 :]:
        record = step(header["kind"], record)
    return record


def _to_version_2(kind: str, record: Record) -> Record:
    if kind == "calibration":
        return {**record, "tabulated": ()}  # the host drew every distribution
    if kind == "fits":
        solution = FIT_SOLUTION.read({**record["solution"], "components": None})
        return {**record, "stderr": standard_errors(solution)}
    return record


def _to_version_3(kind: str, record: Record) -> Record:
    if kind not in ("fit", "fits", "calibration"):
        return record
    record = {**record, "solution": {**record["solution"], "components": None}}
    if kind == "calibration":
        record["simulation"] = _without_labels(record["simulation"])
        if record["contrast"]["kind"] != "regression":
            return {**record, "problem": {**record["problem"], "resolution": None, "warp": "asinh"}}
    return {**record, "problem": _without_labels(record["problem"])}


def _to_version_4(kind: str, record: Record) -> Record:
    if kind == "prediction":
        return {**record, "gradient": None, "parameters": None}
    if kind == "calibration":
        record = {**record, "simulation": {**record["simulation"], "draws": "random"}}
    if kind == "calibration" and record["contrast"]["kind"] != "regression":
        return {**record, "problem": {**record["problem"], "sampling": write_sampling(SIMPLE)}}
    return record


def _without_labels(owner: Record) -> Record:
    return {**owner, "model": {**owner["model"], "labels": NO_LABELS._asdict()}}
