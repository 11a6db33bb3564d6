"""Keeping a user's edits to a run's files, which a later launch would write over.

A launch ends by recording the checksums of those files. The next one compares them.
"""

import contextlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from pdlm.system import files, say

_CHECKSUMS_FILE = ".checksums.json"


def record_checksums(folder: Path, names: Iterable[str]) -> None:
    """Stores the checksums of the files with these names, as a launch leaves them."""
    checksums = {name: files.sha256(folder / name) for name in names if (folder / name).is_file()}
    files.write_json(folder / _CHECKSUMS_FILE, checksums)


def keep_edited(folder: Path, names: Iterable[str]) -> None:
    """Copies each of these files that has changed since the last launch ended."""
    checksums = {}
    with contextlib.suppress(OSError, ValueError, TypeError):  # A killed launch leaves none.
        checksums = dict(json.loads((folder / _CHECKSUMS_FILE).read_bytes()))
    for name in names:
        path = folder / name
        if name in checksums and path.is_file() and files.sha256(path) != checksums[name]:
            copy = files.unused_path(folder / f"edited-{name}")
            with files.atomically(copy) as scratch:
                shutil.copy(path, scratch)
            say(f"Note: {path} has changed since pdlm wrote it. That version is kept as {copy}.")
    files.remove(folder / _CHECKSUMS_FILE)  # This launch's writing will make them wrong.
