"""The file format of saved results and checkpoints: a JSON header and arrays, in NumPy's zip."""

from __future__ import annotations

import json
import os
import uuid
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1


def write_archive(path: Any, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> None:
    """Write all or nothing: a reader finds the old file or the new one."""
    path = Path(path).resolve()
    text = json.dumps({"format": "jaxcal", "version": FORMAT_VERSION, **header})
    members: dict[str, Any] = {**arrays, "header": np.frombuffer(text.encode(), np.uint8)}
    draft = path.with_name(f".{uuid.uuid4().hex}.jaxcal-draft")
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, **members)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def read_archive(path: Any) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays. Nothing in the file is run."""
    with Path(path).open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as members:
                arrays = dict(members)
            header = json.loads(arrays.pop("header").tobytes())
            version = int(header["version"]) if header["format"] == "jaxcal" else int("")
        except (
            ValueError,
            KeyError,
            TypeError,
            EOFError,
            OSError,
            MemoryError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
        ) as error:
            raise ValueError(
                f"{str(path)!r} is damaged, or was not written by jaxcal. It was left as it is."
            ) from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{str(path)!r} is in format {version}, which is newer than this jaxcal reads "
            f"({FORMAT_VERSION}). Upgrade jaxcal to open it."
        )
    return header, arrays
