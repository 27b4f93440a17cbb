"""Bringing the records of earlier formats up to today's."""

from __future__ import annotations

from typing import Any

from jaxcal.core.protocol import standard_errors
from jaxcal.results.storage.problems import FIT_SOLUTION
from jaxcal.storage.archive import Record


def migrated(header: dict[str, Any], record: Record) -> Record:
    if header["version"] == 1 and header["kind"] == "calibration":
        return {**record, "tabulated": ()}  # the host drew every distribution
    if header["version"] == 1 and header["kind"] == "fits":
        return {**record, "stderr": standard_errors(FIT_SOLUTION.read(record["solution"]))}
    return record
