"""Finds the text of each split that `data.source` names."""

import contextlib
import dataclasses
import functools
import glob
import itertools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pdlm.config import WORDS, DataConfig
from pdlm.data import conllu, description, named, record_counts, shards, split_files, text, tfds
from pdlm.data.documents import Document, ReadOptions, open_document, stated_format
from pdlm.data.formats import plain_name
from pdlm.data.passages import Passage, ReadPassages, passages_of
from pdlm.data.split_files import files_by_split as files_by_split
from pdlm.data.split_names import SPLITS as SPLITS
from pdlm.data.split_names import splits_named
from pdlm.errors import UserError, did_you_mean, os_errors

_MOST_NOTES = 3  # on the files of one split


class Origin(NamedTuple):
    """Where a split's text comes from and how it is read, in words."""

    summary: str
    notes: list[str]


@dataclasses.dataclass(frozen=True)
class Part:
    """The text of one split."""

    name: str  # for messages
    files: list[Path]  # Their content decides the tokens,
    kind: str  # and so does their format.
    read: Callable[[], text.WordChunks]
    origin: Callable[[], Origin]
    passages: ReadPassages  # the same text, for sub-words


class Reading(NamedTuple):
    """The rules by which a corpus's files are chosen and opened. The defaults are today's."""

    in_folder: Callable[[Path, Sequence[str], str], dict[str, list[Path]]] = split_files.in_folder
    options_for: Callable[[Path, ReadOptions], ReadOptions] = lambda path, options: options


# By `data.read_as`. The migrations of stored runs add those of earlier releases, newest first.
READINGS: dict[str | None, Reading] = {None: Reading()}


def _reading(data: DataConfig) -> Reading:
    if data.read_as not in READINGS:
        raise UserError(f"data.read_as={data.read_as} is only for stored runs. Leave it out.")
    return READINGS[data.read_as]


def _options_for(path: Path, data: DataConfig) -> ReadOptions:
    return _reading(data).options_for(path, ReadOptions.of_corpus(data))


def resolve(data: DataConfig) -> DataConfig:
    """Returns `data` with an absolute path, and with `keep_blank_lines` decided."""
    source, is_wikitext = data.source, data.source == "wikitext2"
    if source.startswith("tfds:"):
        source = "tfds:" + tfds.located(source.removeprefix("tfds:"))
    elif source not in named.CORPORA:
        path = Path(source).expanduser()
        if shards.is_pattern(source):
            source = str(Path(glob.escape(str(Path.cwd()))) / path)
            texts = shards.matching(source)
        else:
            _require_file_or_folder(source)
            source = str(path.absolute())
            texts = files_by_split(path)["train"] if path.is_dir() else [path]
        is_wikitext = any(re.fullmatch(r"wiki\..*\.tokens", plain_name(p)) for p in texts)
    keep = is_wikitext if data.keep_blank_lines is None else data.keep_blank_lines
    return dataclasses.replace(data, source=source, keep_blank_lines=keep)


def _require_file_or_folder(source: str) -> None:
    path = Path(source).expanduser()
    with os_errors(f"read data.source={source}", "Check the path and its permissions."):
        if not source or not path.exists():
            siblings = [str(p) for p in path.parent.iterdir()] if path.parent.is_dir() else []
            usage = "Give a folder, a file, a pattern, ptb, wikitext2 or tfds:NAME."
            hint = did_you_mean(source, [*named.CORPORA, *siblings], usage)
            raise UserError(f"data.source={source!r} does not exist. {hint}")
    if not path.is_dir() and not path.is_file():
        raise UserError(
            f"data.source={source!r} is a pipe or a device. Save the text to a file first."
        )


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
    """Returns those of `splits` that a resolved source has. The others are cut from `train`."""
    if data.source.startswith("tfds:"):
        return {split: part for split, part in _tfds_parts(data).items() if split in splits}
    path, unread = Path(data.source), list[Path]()
    if data.source in named.CORPORA:
        files = {split: [file] for split, file in named.fetch(data.source).items()}
    elif shards.is_pattern(data.source):
        files = split_files.in_pattern(data.source)
    elif path.is_dir():
        files = _reading(data).in_folder(path, splits, data.format)
        unread = split_files.passed_over(files, splits) if "train" in files else []
    else:
        files = {"train": [path]}
    return {
        split: part_of(paths, data, unread if split == "train" else ())
        for split, paths in files.items()
        if split in splits
    }


def local_files(data: DataConfig) -> list[Path]:
    """Returns the user's own files that a resolved source names, if they are still there."""
    if data.source in named.CORPORA or data.source.startswith("tfds:"):
        return []
    with contextlib.suppress(UserError):
        return [path for part in parts(data).values() for path in part.files]
    with contextlib.suppress(UserError):  # Word vectors need no other split.
        return parts(data, ["train"])["train"].files
    return []


def part_of(paths: list[Path], data: DataConfig, unread: Sequence[Path] = ()) -> Part:
    """Returns the text of some files, read one after the other. A note names the `unread`."""
    formats = [stated_format(path, _options_for(path, data)) or "auto" for path in paths]

    def documents() -> Iterator[Document]:
        for path in paths:
            if shards.is_counted(path) and not path.stat().st_size:
                raise UserError(f"The shard {path} has no bytes. Copy or download it again.")
            yield open_document(path, _options_for(path, data))

    def read() -> text.WordChunks:
        for document in documents():
            yield from text.tokens_of(document, data)

    def passages() -> Iterator[Passage]:
        for document in documents():
            yield from passages_of(document)

    name = str(paths[0]) if len(paths) == 1 else f"the text of {description.shown_files(paths)}"
    kind = formats[0] if len(set(formats)) == 1 else " ".join(formats)
    origin = functools.partial(_origin, paths, documents, name, kind, data, unread)
    return Part(name, paths, kind, read, origin, passages)


def sentences(part: Part, data: DataConfig) -> Iterator[list[conllu.Word]]:
    """Yields the sentences of a part whose files are CoNLL-U."""
    for path in part.files:
        document = open_document(path, _options_for(path, data)._replace(format="conllu"))
        yield from conllu.sentences(document.blocks, document.name)


def _origin(
    paths: list[Path],
    documents: Callable[[], Iterator[Document]],
    name: str,
    kind: str,
    data: DataConfig,
    unread: Sequence[Path],
) -> Origin:
    readings: dict[str, None] = {}  # as an ordered set
    notes: list[str] = []
    has_records = False
    for path, document in zip(paths, documents(), strict=True):
        readings[document.describe()] = None
        notes += document.notes
        has_records |= document.rows is not None
        if not path.stat().st_size:
            notes.append(f"Note: {path} is empty.")
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"Note: and {len(notes) - _MOST_NOTES:,} more like those."]
    if unread:
        notes.append(f"Note: no split reads {description.shown_files(unread)}.")
    origin = Origin(f"{description.shown_files(paths)} ({'; '.join(readings)})", notes)
    if not has_records:
        return origin

    def tables() -> Iterator[record_counts.Table]:
        for document in documents():
            texts = (text for _, text in document.rows or ())
            yield record_counts.Table(texts, document.heading or "", document.headings)

    return _with_counts(origin, record_counts.counted(tables, paths, kind, data), name, data)


def _with_counts(
    origin: Origin, counts: record_counts.Counts, name: str, data: DataConfig
) -> Origin:
    keeps_blanks = bool(data.keep_blank_lines) and data.tokenizer == WORDS
    notes = [*origin.notes, *counts.notes(name, data, keeps_blanks)]
    return Origin(f"{origin.summary}: {counts.summary()}", notes)


def describe(by_split: Mapping[str, Part]) -> tuple[list[str], list[str]]:
    """Returns lines that say what each split is read from and starts with, and any notes."""
    lines = []
    notes = []
    for split in filter(by_split.__contains__, SPLITS):
        part = by_split[split]
        origin = part.origin()
        lines += [f"{split}: {origin.summary}"]
        lines += [f"  starts: {description.shown_tokens(part.read())}"]
        notes += origin.notes
    return lines, notes


def _tfds_parts(data: DataConfig) -> dict[str, Part]:
    builder = tfds.open_dataset(data.source.removeprefix("tfds:"), data.text_field)
    if data.prompt_field is not None:  # Opening checks the name.
        tfds.open_dataset(data.source.removeprefix("tfds:"), data.prompt_field)
    is_checked = data.format == "auto" and data.read_as is None

    def part(split: str) -> Part:
        name = f"{data.source} ({split})"
        paths = tfds.files_of(builder)
        kind = f"tfds:{split}"

        def read() -> text.WordChunks:
            examples = enumerate(tfds.texts(builder, split, data.text_field), 1)
            chunks = text.tokens_of_rows(examples, f"{name}, record", data)
            return text.require_words(chunks, name, "data.format=text" if is_checked else None)

        def passages() -> Iterator[Passage]:
            texts = tfds.texts(builder, split, data.text_field)
            prompts: Iterable[str] = itertools.repeat("")
            if data.prompt_field is not None:
                prompts = tfds.texts(builder, split, data.prompt_field)
            return (one for one in map(Passage, texts, prompts) if one.text.strip())

        def tables() -> Iterator[record_counts.Table]:
            texts = tfds.texts(builder, split, data.text_field)
            yield record_counts.Table(texts, data.text_field, tfds.features(builder, split))

        def origin() -> Origin:
            found = Origin(f"{data.source} (split {split}, feature {data.text_field!r})", [])
            return _with_counts(found, record_counts.counted(tables, paths, kind, data), name, data)

        return Part(name, paths, kind, read, origin, passages)

    found = {
        ours: part(theirs)
        for theirs in sorted(builder.info.splits)
        for ours in splits_named([theirs])
    }
    if "train" not in found:
        raise UserError(
            f"data.source={data.source} has no train split. Choose a data set that has one."
        )
    return found
