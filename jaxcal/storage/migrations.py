"""Bringing the records of earlier formats up to today's."""

from __future__ import annotations

from typing import Any

from jaxcal.core.new_inputs import NO_LABELS
from jaxcal.core.solution import standard_errors
from jaxcal.simulation.sampling.design import SIMPLE
from jaxcal.storage.archive import Record
from jaxcal.storage.problems import FIT_SOLUTION, SAMPLING


def migrated(header: dict[str, Any], record: Record) -> Record:
    for step in (_to_version_2, _to_version_3, _to_version_4)[header["version"] - 1 :]:
        record = step(header["kind"], record)
    return record


def _to_version_2(kind: str, record: Record) -> Record:
    if kind == "calibration":
        return {**record, "tabulated": ()}  # the host drew every distribution
    if kind == "fits":
        solution = FIT_SOLUTION.read({**record["solution"], "components": None, "details": None})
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
    if "noise" in record.get("problem", {}):
        record = _as_plain_least_squares(record)
    if kind == "fits":
        return {**record, "shape": (len(record["ys"]),), "shared": ()}
    if kind == "prediction":
        return {**record, "gradient": None, "parameters": None}
    if kind == "calibration":
        record = {**record, "simulation": {**record["simulation"], "draws": "random"}}
        return {**record, "problem": {**record["problem"], "sampling": SAMPLING.write(SIMPLE)}}
    return record


def _as_plain_least_squares(record: Record) -> Record:
    problem, solution = record["problem"], record["solution"]
    noise = _with_nulls(problem["noise"], "law", "censoring", "correlation")
    problem = _with_nulls(problem, "prior", "errors", "input_noise") | {"noise": noise}
    details = _with_nulls(
        solution["details"], "loglik", "deviance", "dispersion", "rho", "joint_rank", "hat_factor"
    )
    details["weighting"] = details["weighting"] and _with_nulls(details["weighting"], "odds")
    components = solution["components"] and _with_nulls(solution["components"], "slopes")
    return {
        **record,
        "problem": problem,
        "solution": {**solution, "details": details, "components": components},
    }


def _with_nulls(record: Record, *names: str) -> Record:
    return record | dict.fromkeys(names)


def _without_labels(owner: Record) -> Record:
    return {**owner, "model": {**owner["model"], "labels": NO_LABELS._asdict()}}
