"""What `data.source` names: which text belongs to which split."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from pdlm.config import DataConfig
from pdlm.data import named, text, tfds
from pdlm.errors import UserError, did_you_mean, os_errors

SPLITS = ("train", "valid", "test")
_SPLIT_NAMES = {
    "train": ("train", "training"),
    "valid": ("valid", "validation", "dev", "val"),
    "test": ("test",),
}
_TEXT_SUFFIXES = ("", ".txt", ".text", ".tokens", ".raw", *text.JSON_SUFFIXES)


@dataclasses.dataclass(frozen=True)
class Part:
    """The text of one split."""

    name: str  # for messages
    files: list[Path]  # their content decides the tokens
    kind: str  # and so does the way that they are read
    read: Callable[[], text.WordChunks]


def resolve(data: DataConfig) -> DataConfig:
    """`data` with an absolute path, and `keep_blank_lines` decided."""
    source, wikitext = data.source, data.source == "wikitext2"
    if source not in named.CORPORA and not source.startswith("tfds:"):
        path = Path(source).expanduser()
        with os_errors(f"read data.source={source}", "Check the path and its permissions."):
            if not source or not path.exists():
                siblings = [str(p) for p in path.parent.iterdir()] if path.parent.is_dir() else []
                usage = "Give a folder, a file, ptb, wikitext2 or tfds:NAME."
                hint = did_you_mean(source, [*named.CORPORA, *siblings], usage)
                raise UserError(f"data.source={source!r} does not exist. {hint}")
        if not path.is_dir() and not path.is_file():
            raise UserError(
                f"data.source={source!r} is a pipe or a device. Save the text to a file first."
            )
        texts = _likeliest(files_by_split(path)["train"]) if path.is_dir() else [path]
        wikitext = any(re.fullmatch(r"wiki\..*\.tokens", text.plain_name(p)) for p in texts)
        source = str(path.absolute())
    keep = wikitext if data.keep_blank_lines is None else data.keep_blank_lines
    return dataclasses.replace(data, source=source, keep_blank_lines=keep)


def require_treebank(source: str) -> None:
    """Refuses a tagger's `data.source` unless it is a folder."""
    if source in named.CORPORA or not Path(source).expanduser().is_dir():
        exists = source in named.CORPORA or os.path.lexists(Path(source).expanduser())
        raise UserError(
            f"A tagger needs a folder as data.source, and {source!r} "
            f"{'is no treebank' if exists else 'does not exist'}. Set --config.data.source to one "
            "with *-train.conllu, *-dev.conllu and *-test.conllu; tagger.train, tagger.valid and "
            "tagger.test can name other files in it."
        )


def parts(data: DataConfig, splits: Sequence[str] = SPLITS) -> dict[str, Part]:
    """Those of `splits` that a resolved source has. The others are cut from `train`."""
    if data.source.startswith("tfds:"):
        return {split: part for split, part in _tfds_parts(data).items() if split in splits}
    if data.source in named.CORPORA:
        paths = named.fetch(data.source)
    else:
        path = Path(data.source)
        paths = _split_files(path, splits) if path.is_dir() else {"train": path}
    return {
        split: Part(
            str(path),
            [path],
            text.format_of(path),
            functools.partial(text.read_file, path, data),
        )
        for split, path in paths.items()
        if split in splits
    }


def _splits_named(words: Iterable[str]) -> list[str]:
    present = set(words)
    return [split for split, names in _SPLIT_NAMES.items() if present.intersection(names)]


def files_by_split(folder: Path) -> dict[str, list[Path]]:
    """The files whose names say which split they are."""
    with os_errors(f"read data.source={folder}", "Check its permissions."):
        paths = sorted(
            path for path in folder.iterdir() if path.is_file() and not path.name.startswith(".")
        )
    found: dict[str, list[Path]] = {split: [] for split in SPLITS}
    for path in paths:
        splits = _splits_named(re.split(r"[._\- ]", text.plain_name(path)))
        if len(splits) == 1:
            found[splits[0]].append(path)
    return found


def _likeliest(paths: list[Path]) -> list[Path]:
    paths = [p for p in paths if Path(text.plain_name(p)).suffix in _TEXT_SUFFIXES] or paths
    # Mikolov's archive has ptb.char.train.txt beside ptb.train.txt.
    return [p for p in paths if ".char." not in p.name] or paths


def _split_files(folder: Path, wanted: Sequence[str]) -> dict[str, Path]:
    found, chosen = files_by_split(folder), {}
    for split in wanted:
        matches = _likeliest(found[split])
        if not matches:
            names = " or ".join(f"{name}.txt" for name in _SPLIT_NAMES[split][:3])
            raise UserError(
                f"data.source={folder} has no {split} split. Add a file such as {names}, "
                "or give one file as the source, to have it split."
            )
        if len(matches) > 1:
            raise UserError(
                f"data.source={folder} has several {split} files: "
                f"{', '.join(p.name for p in matches)}. Keep one in the folder."
            )
        chosen[split] = matches[0]
    return chosen


def _tfds_parts(data: DataConfig) -> dict[str, Part]:
    builder = tfds.open_dataset(data.source.removeprefix("tfds:"), data.text_field)

    def part(split: str) -> Part:
        name = f"{data.source} ({split})"
        return Part(
            name,
            tfds.files_of(builder),
            f"tfds:{split}",
            lambda: text.read_records(tfds.texts(builder, split, data.text_field), name, data),
        )

    found = {
        ours: part(theirs)
        for theirs in sorted(builder.info.splits)
        for ours in _splits_named([theirs])
    }
    if "train" not in found:
        raise UserError(
            f"data.source={data.source} has no train split. Choose a data set that has one."
        )
    return found
