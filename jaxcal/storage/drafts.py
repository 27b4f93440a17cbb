"""Writing a file all or nothing, through a draft beside it that then takes its place.

A writer holds a lock on its draft, which the system frees if the writer is killed. So the next
writer can tell an abandoned draft from one in use.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

FilePath = str | os.PathLike[str]

_SUFFIX = ".jaxcal-draft"
# Seconds for which the drafts of other files are left: a cluster's nodes may not share locks.
_GRACE = 3600


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A reader finds the old file or the new one, which keeps the old one's permissions."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"The folder {str(path.parent)!r} does not exist. Create it first.")
    old = path.stat() if path.exists() else None
    if old is not None and not stat.S_ISREG(old.st_mode):
        kind = IsADirectoryError if stat.S_ISDIR(old.st_mode) else OSError
        raise kind(f"{str(path)!r} is not an ordinary file. Give the path of one.")
    prefix = f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}."
    _remove_abandoned(path.parent, prefix)
    with _new_draft(path.parent, prefix, 0o666 if old is None else 0o600) as draft:
        with draft.open("r+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if old is not None:
            _copy_permissions(old, draft)
        os.replace(draft, path)


@contextlib.contextmanager
def _new_draft(folder: Path, prefix: str, mode: int) -> Iterator[Path]:
    while True:
        draft = folder / f"{prefix}{uuid.uuid4().hex}{_SUFFIX}"
        draft.touch(mode, exist_ok=False)
        try:
            with contextlib.ExitStack() as stack:
                with contextlib.suppress(OSError):  # a file system without locks
                    stack.enter_context(_locked(draft, wait=True))
                if draft.exists():  # another writer may have come before the lock
                    yield draft
                    return
        finally:
            draft.unlink(missing_ok=True)


def _remove_abandoned(folder: Path, prefix: str) -> None:
    for draft in folder.glob(f".*{_SUFFIX}"):
        with contextlib.suppress(OSError):  # in use, gone already, or another user's
            if draft.name.startswith(prefix) or time.time() - draft.stat().st_mtime > _GRACE:
                with _locked(draft, wait=False):
                    draft.unlink()


@contextlib.contextmanager
def _locked(draft: Path, wait: bool) -> Iterator[None]:
    if sys.platform == "win32":  # which refuses to remove a file that is open
        yield
        return
    with draft.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _copy_permissions(old: os.stat_result, draft: Path) -> None:
    if sys.platform != "win32":
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):  # not ours to give
                os.chown(draft, owner, group)
    with contextlib.suppress(PermissionError):  # a file system without modes
        draft.chmod(stat.S_IMODE(old.st_mode))
