"""A text in many files: patterns, numbered shards, and their order."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from pdlm.data.formats import plain_name
from pdlm.errors import UserError

# A number that stands alone in a name, as in train-3.txt or train.part3.txt, and unlike train_v3.
# The Hugging Face hub adds the number of shards, and sometimes a hash.
_NUMBER = re.compile(
    r"(?:(?<![a-z0-9])|(?<=part)|(?<=shard)|(?<=chunk))"
    r"(?P<index>\d{1,9})(?:[-_]of[-_](?P<count>\d{1,9})(?:-[0-9a-f]{8,})?)?(?![a-z0-9])"
)


def in_order(paths: Iterable[Path]) -> list[Path]:
    """Returns files in name order, with numbers compared by value: 2 comes before 10."""

    def key(path: Path) -> tuple[list[str | int], Path]:
        parts = re.split("([0-9]+)", str(path))
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], path

    return sorted(paths, key=key)


def is_pattern(source: str | os.PathLike[str]) -> bool:
    """Returns whether a path has wild cards, and is not the name of a file as it stands."""
    path = Path(source).expanduser()
    return bool(re.search(r"[*?\[]", str(path))) and not os.path.lexists(path)


def matching(source: str | os.PathLike[str]) -> list[Path]:
    """Returns the files of a pattern in name order. Any other path is returned alone."""
    if not is_pattern(source):
        return [Path(source).expanduser()]
    # Unlike `Path.glob`, this takes an absolute pattern and leaves hidden files out.
    found = set(map(Path, glob.glob(str(Path(source).expanduser()), recursive=True)))  # noqa: PTH207
    # A broken link stays, so that reading it gives a message.
    paths = in_order(path for path in found if path.is_file() or not path.exists())
    if not paths:
        raise UserError(f"No file matches {source}. Check the pattern and its folder.")
    return paths


def _number(path: Path) -> re.Match[str] | None:
    """Returns the last number in a file's name."""
    numbers = list(_NUMBER.finditer(plain_name(path)))
    return numbers[-1] if numbers else None


def unnumbered(path: Path) -> str:
    name, number = plain_name(path), _number(path)
    return f"{name[: number.start()]}#{name[number.end() :]}" if number else name


def is_counted(path: Path) -> bool:
    """Returns whether a file's name states the number of shards, as train-0-of-2.csv does."""
    number = _number(path)
    return bool(number and number["count"])


def series(paths: Iterable[Path]) -> list[list[Path]]:
    """Groups files into series of shards. A file that is no shard is a series of its own.

    Shards have names that differ only in a number, which starts at 0 or 1. So `train.bpe.8000`
    and `train.bpe.32000` are two texts.
    """
    groups: dict[str, list[Path]] = {}
    for path in in_order(paths):
        groups.setdefault(unnumbered(path), []).append(path)
    found = []
    for group in groups.values():
        indices = _indices(group)
        is_series = len(set(indices)) == len(group) and (min(indices) <= 1 or is_counted(group[0]))
        found += [group] if is_series else [[path] for path in group]
    return found


def _indices(paths: list[Path]) -> list[int]:
    return [int(number["index"]) for number in map(_number, paths) if number]


def check_one_set(paths: list[Path]) -> None:
    """Refuses shards that state different counts, since an old copy then lies beside a new one."""
    first_of_set: dict[tuple[Path, str], tuple[Path, int]] = {}
    for path in paths:
        number = _number(path)
        if number and number["count"]:
            count = int(number["count"])
            first, stated = first_of_set.setdefault((path.parent, unnumbered(path)), (path, count))
            if stated != count:
                raise UserError(
                    f"{first} and {path.name} belong to two sets of shards, which may hold the "
                    "same text. Move one set out of the folder."
                )


def check_complete(paths: list[Path]) -> None:
    """Refuses a series that lacks a shard."""
    number, indices = _number(paths[0]), _indices(paths)
    if number is None:
        return
    count = int(number["count"] or max(indices) - min(indices) + 1)
    if len(paths) == count:
        return
    first = 0 if number["count"] and max(indices) < count else min(min(indices), 1)
    missing = min(set(range(first, first + len(paths) + 1)) - set(indices))
    raise UserError(
        f"{paths[0]} is one of {count} shards, but its folder has {len(paths)}: number {missing} "
        "is missing. Fetch it. To read only the files that are there, set data.source to a "
        f"pattern such as '{paths[0].parent / ('*' + paths[0].suffix)}'."
    )
