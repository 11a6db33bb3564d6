"""How pdlm 0.1 chose and read a corpus's files: `data.format=legacy`.

A run that was trained on such a reading goes on with it, so these rules never change.
"""

import re
from collections.abc import Sequence
from pathlib import Path

from pdlm.data.split_names import splits_named
from pdlm.errors import UserError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = ("", ".txt", ".text", ".tokens", ".raw", *_JSON_SUFFIXES)


def _plain_name(path: Path) -> str:
    return (path.stem if path.suffix.lower() in (".gz", ".bz2", ".xz") else path.name).lower()


def format_of(path: Path) -> str:
    """Returns "jsonl", "conllu" or "text", by the file's name."""
    name = _plain_name(path)
    if name.endswith(_JSON_SUFFIXES):
        return "jsonl"
    return "conllu" if name.endswith(".conllu") else "text"


def likeliest(paths: list[Path]) -> list[Path]:
    """Returns the files of one split that are most likely its text."""
    paths = [p for p in paths if Path(_plain_name(p)).suffix in TEXT_SUFFIXES] or paths
    # Mikolov's archive has ptb.char.train.txt beside ptb.train.txt.
    return [p for p in paths if ".char." not in p.name] or paths


def split_files(folder: Path, files: list[Path], wanted: Sequence[str]) -> dict[str, list[Path]]:
    """Returns the one file of each split, among the `files` of a folder."""
    chosen = {}
    for split in wanted:
        named = [p for p in files if splits_named(re.split(r"[._\- ]", _plain_name(p))) == [split]]
        chosen[split] = likeliest(named)
        if len(chosen[split]) != 1:
            raise UserError(
                f"data.format=legacy needs one {split} file in data.source={folder}, which has "
                f"{len(chosen[split])}. Restore the folder, or set data.format=auto."
            )
    return chosen
