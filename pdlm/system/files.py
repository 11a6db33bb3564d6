"""Writing files so that a crash leaves the old version or the new one, never half of one."""

import contextlib
import hashlib
import json
import math
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from pdlm.errors import UserError

CACHE_FIX = "Free some space, or set PDLM_CACHE_DIR to a folder that you can write to."


def cache_folder() -> Path:
    """Where fetched and encoded corpora are kept."""
    return Path(
        os.environ.get("PDLM_CACHE_DIR") or platformdirs.user_cache_dir("pdlm")
    ).expanduser()


def sha256(path: Path) -> str:
    """The checksum of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path for a file or a new folder, moved to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        for written in [*scratch.rglob("*"), scratch] if scratch.is_dir() else [scratch]:
            _flush(written)
        scratch.replace(path)
        _flush(path.parent)
    finally:
        remove(scratch)


def exclusive(path: Path, if_taken: str) -> contextlib.AbstractContextManager[Any]:
    """Takes a lock now, to be held by a `with`. The system frees that of a process that dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(path, blocking=False).acquire()
    except filelock.Timeout:
        raise UserError(if_taken) from None


def remove_partials(folder: Path, name: str = "*") -> None:
    """Clears what killed writers left. The caller must hold the lock that they held."""
    for scratch in folder.glob(f".{name}.*.partial"):
        remove(scratch)


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces a file atomically."""
    with atomically(path) as scratch:
        scratch.write_bytes(content)


def write_json(path: Path, value: Any) -> None:
    """Replaces a JSON file atomically."""
    write_bytes(path, (to_json(value, indent=2) + "\n").encode())


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, with `null` for a number that is not finite."""

    def strict(x: Any) -> Any:
        if isinstance(x, dict):
            return {key: strict(item) for key, item in x.items()}
        if isinstance(x, list | tuple):
            return [strict(item) for item in x]
        return None if isinstance(x, float) and not math.isfinite(x) else x

    return json.dumps(strict(value), indent=indent)


def _flush(path: Path) -> None:
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
