"""The container of saved results and checkpoints: a JSON header and NumPy arrays, in a zip file."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from jaxcal.core.arrays import read_only
from jaxcal.storage.drafts import FilePath, replacing

Record = dict[str, Any]
Archive = tuple[Record, dict[str, np.ndarray]]  # the header and the arrays

FORMAT_VERSION = 4
_HEADER = "header.json"


def write_archive(
    path: FilePath, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    with replacing(path) as file:
        write_to(file, header, arrays)


def write_to(file: BinaryIO, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    text = json.dumps({"format": "jaxcal", "version": FORMAT_VERSION, **header}, allow_nan=False)
    with zipfile.ZipFile(file, "w") as archive:
        # A bare ZipInfo has a fixed date, so equal results give equal files.
        archive.writestr(zipfile.ZipInfo(_HEADER), text)
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_from(file: BinaryIO, path: FilePath) -> Archive:
    """What `file` holds, which came from `path`. Nothing in it is run."""
    try:
        with zipfile.ZipFile(file) as archive:
            header = json.loads(archive.read(_HEADER))
            if header["format"] != "jaxcal" or header["version"] < 1:
                raise ValueError("The header names another format.")
            if header["version"] <= FORMAT_VERSION:
                return header, _arrays(archive)
    except MemoryError:
        raise
    except Exception as error:  # zipfile and NumPy raise a dozen kinds at bad bytes
        raise damaged(path) from error
    raise ValueError(
        f"{str(path)!r} is in format {header['version']}, which is newer than this jaxcal reads "
        f"({FORMAT_VERSION}). Upgrade jaxcal to open it."
    )


def damaged(path: FilePath) -> ValueError:
    return ValueError(
        f"{str(path)!r} is damaged, or was not written by jaxcal. It was left as it is."
    )


def _arrays(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    # Checksums come first, since NumPy would believe a damaged shape.
    if (name := archive.testzip()) is not None:
        raise ValueError(f"{name} fails its checksum.")
    arrays = {}
    for name in archive.namelist():
        if name != _HEADER:
            with archive.open(name) as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
            arrays[name.removesuffix(".npy")] = array
    return arrays


def as_archive(kind: str, name: str, record: Record) -> Archive:
    """With the record under `name` in the header."""
    arrays: dict[str, np.ndarray] = {}
    return {"kind": kind, name: _split_arrays(record, name, arrays)}, arrays


def _split_arrays(value: object, place: str, arrays: dict[str, np.ndarray]) -> Any:
    """`value` as JSON. Its arrays move to `arrays`, each named by its place in the record."""
    if isinstance(value, dict):
        return {key: _split_arrays(part, f"{place}.{key}", arrays) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_split_arrays(part, f"{place}.{i}", arrays) for i, part in enumerate(value)]
    if value is None or isinstance(value, int | str):
        return value
    if type(value) is float and np.isfinite(value):
        return value
    arrays[place] = np.asarray(value)
    return {"$scalar" if np.isscalar(value) else "$array": place}


def join_arrays(value: object, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `_split_arrays`, with tuples for lists."""
    if isinstance(value, list):
        return tuple(join_arrays(part, arrays) for part in value)
    if not isinstance(value, dict):
        return value
    if "$array" in value:
        return read_only(arrays[value["$array"]])
    if "$scalar" in value:
        return arrays[value["$scalar"]][()]
    return {key: join_arrays(part, arrays) for key, part in value.items()}
