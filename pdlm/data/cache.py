"""The cache of encoded corpora: a folder for each content and options."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from pdlm.config import WORDS, DataConfig
from pdlm.data.sources import Part
from pdlm.errors import os_errors
from pdlm.system import files

# Part of the key: raise it when the same text would be encoded differently.
_ENCODER_VERSION = 5
_Entry = TypeVar("_Entry")


def key_of(parts: Mapping[str, Part], data: DataConfig, *more: files.Json) -> str:
    """Returns the name of an entry that depends on this text, these options and `more`."""
    options = dataclasses.asdict(data)
    del options["source"], options["word_dropout"], options["long_records"]
    options["tokenizer"] = data.tokenizer == WORDS  # The reader depends on no more than that.
    with os_errors(f"read data.source={data.source}", "Check its permissions."):
        contents = {
            split: [part.kind, *map(files.sha256, part.files)] for split, part in parts.items()
        }
    described = json.dumps([_ENCODER_VERSION, options, contents, *more], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()[:32]


def cached(
    key: str, read: Callable[[Path], _Entry | None], write: Callable[[Path], None]
) -> _Entry:
    """Returns an entry. If `read` finds it missing or damaged, `write` first fills its folder."""
    folder = files.cache_folder() / "encoded" / key
    if (entry := read(folder)) is not None:
        return entry
    with os_errors(f"write to the cache {folder.parent}", files.CACHE_FIX):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(folder.with_suffix(".lock")):
            if read(folder) is None:  # Another process may just have done this very job.
                files.remove(folder)
                files.remove_partials(folder.parent, folder.name)
                with files.atomically(folder) as scratch:
                    scratch.mkdir()
                    write(scratch)
    entry = read(folder)
    assert entry is not None
    return entry
