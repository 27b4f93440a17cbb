"""The container of saved results and checkpoints: a JSON header and NumPy arrays, in a zip file."""

from __future__ import annotations

import io
import json
import os
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1
_HEADER = "header.json"


def write_archive(path: Any, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write all or nothing: a reader finds the old file or the new one."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    text = json.dumps({"format": "jaxcal", "version": FORMAT_VERSION, **header}, allow_nan=False)
    draft = path.with_name(f".{uuid.uuid4().hex}.jaxcal-draft")
    try:
        with draft.open("xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                # A bare ZipInfo has a fixed date, so equal results give equal files.
                archive.writestr(zipfile.ZipInfo(_HEADER), text)
                for name, array in arrays.items():
                    info = zipfile.ZipInfo(f"{name}.npy")
                    with archive.open(info, "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_archive(
    path: Any, content: bytes | None = None
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays of a file, or of its `content`. Nothing in it is run."""
    with Path(path).open("rb") if content is None else io.BytesIO(content) as file:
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


def damaged(path: Any) -> ValueError:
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
