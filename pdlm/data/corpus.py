"""A corpus as memory-mapped word ids, encoded once and cached by content and options."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pdlm.config import DataConfig
from pdlm.data import cache, named, overlap, sources
from pdlm.data.examples import Examples
from pdlm.data.numbering import Numbering
from pdlm.data.sources import SPLITS, Part
from pdlm.data.vocabulary import Ids, Vocabulary, WordIds
from pdlm.errors import UserError
from pdlm.system import files, progress_bar

_CHUNK = 2**20
_LONGEST_LINE = 256  # words
ID = np.dtype("<i4")
_UNKNOWN_FILE = "unknown.json"

Summary = dict[str, Any]  # JSON, as a run's `config.json` stores it


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The splits of a text, as ids. An id past the vocabulary's end is an unknown word.

    A corpus for a model that reads spellings is called spelled. Only such a corpus has unknown
    words in `train` too, and lists them in `unknown_words`.
    """

    vocabulary: Vocabulary
    splits: dict[str, Ids]
    unknown: dict[str, int]  # tokens read as <unk> because the vocabulary lacks them
    checksum: str  # of the ids and the vocabulary, however the files were saved
    folder: Path
    unknown_words: Sequence[str] = ()  # by id, from the vocabulary's end
    parts: Mapping[str, Part] = dataclasses.field(default_factory=dict)  # what it was read from
    overlap: Sequence[str] = ()  # lines on the held-out text that `train` has too

    def examples(self, split: str) -> Examples:
        """Returns a split with its loss mask, and with the offset of each of its texts."""
        return Examples.of_words(self.splits[split], self.vocabulary.bos)

    def attach_to(self, run: Path) -> None:
        """Stores what else a trained model needs of its corpus, beside the vocabulary."""

    def shortened(self, tokens: int) -> "Corpus":
        """Returns a copy with no more than about this many tokens in each held-out split."""
        held_out = {split: ids[:tokens] for split, ids in self.splits.items() if split != "train"}
        return dataclasses.replace(self, splits=self.splits | held_out)

    def summary(self) -> Summary:
        """Returns the checksum and the sizes, which a run stores."""
        tokens = {split: len(ids) for split, ids in self.splits.items()}
        return {
            "checksum": self.checksum,
            "vocabulary": len(self.vocabulary),
            "tokens": tokens,
            "unknown": self.unknown,
        }

    def describe(self) -> str:
        """Returns what training prints: the files and how they were read, the sizes, and notes."""
        lines, notes = self.describe_parts()
        if self.parts and (cut := [split for split in self.splits if split not in self.parts]):
            lines.append(f"{' and '.join(cut)}: held out of train")
        lines += self.overlap
        sizes = [
            f"{split} {len(ids):,} ({self.unknown[split] / len(ids):.2%} unknown)"
            for split, ids in self.splits.items()
        ]
        lines.append(f"Vocabulary {len(self.vocabulary):,}; tokens: {', '.join(sizes)}")
        return "\n".join([*lines, *notes])

    def describe_parts(self) -> tuple[list[str], list[str]]:
        """Returns lines that say what each split is read from and starts with, and any notes."""
        return sources.describe(self.parts)


def load_corpus(data: DataConfig, splits: Sequence[str] = SPLITS, spelled: bool = False) -> Corpus:
    """Returns the corpus that `data` describes. It is fetched and encoded if need be."""
    data = sources.resolve(data)
    parts = sources.parts(data, splits)
    corpus = cache.cached(
        cache.key_of(parts, data, splits, spelled),
        lambda folder: open_encoded(folder, splits),
        lambda folder: _encode(parts, data, splits, folder, spelled),
    )
    return dataclasses.replace(corpus, parts=parts)


def load_in_words(data: DataConfig, words: Sequence[str], spelled: bool) -> Corpus:
    """Returns the corpus with another run's words as its vocabulary, in that run's order."""
    own = load_corpus(dataclasses.replace(data, min_count=1, max_vocabulary=None), spelled=True)
    numbers = WordIds(words)
    renumbered = numbers.encode([*own.vocabulary.words, *own.unknown_words])
    splits = {split: renumbered[ids] for split, ids in own.splits.items()}
    unknown = {split: int((ids >= len(words)).sum()) for split, ids in splits.items()}
    vocabulary = Vocabulary(tuple(words), np.zeros(len(words), np.int64))
    known = vocabulary.known(splits["train"])
    np.add.at(vocabulary.counts, known, 1)
    return dataclasses.replace(
        own,
        vocabulary=vocabulary,
        splits=splits if spelled else splits | {"train": known},
        unknown=unknown,
        checksum=hashlib.sha256(own.checksum.encode() + vocabulary.to_json()).hexdigest(),
        unknown_words=numbers.since(len(words)) if spelled else (),
    )


def is_guarded(data: DataConfig) -> bool:
    """Returns whether a source's splits are checked. A benchmark's stay as all others use them."""
    return data.guard_splits and data.source not in named.CORPORA


def seal(folder: Path, vocabulary: Vocabulary, unknown: dict[str, int], overlap: list[str]) -> None:
    """Completes a folder that holds the ids of each split in `unknown`."""
    (folder / "vocabulary.json").write_bytes(vocabulary.to_json())
    summary = {"checksum": _checksum(folder, list(unknown)), "unknown": unknown, "overlap": overlap}
    (folder / "corpus.json").write_bytes(json.dumps(summary).encode())


def _checksum(folder: Path, splits: Sequence[str]) -> str:
    names = ["vocabulary.json", *(f"{split}.ids" for split in splits)]
    # Only some corpora have these: the unknown words, or the masks and offsets of sub-words.
    names += sorted({path.name for path in folder.iterdir()} - {*names, "corpus.json"})
    return hashlib.sha256(
        "".join(files.sha256(folder / name) for name in names).encode()
    ).hexdigest()


def open_encoded(folder: Path, splits: Sequence[str]) -> Corpus | None:
    """Returns the cached corpus, or `None` if it is missing or damaged."""
    try:
        stored = json.loads((folder / "corpus.json").read_bytes())
        if stored["checksum"] != _checksum(folder, splits):
            return None
        vocabulary = Vocabulary.from_json((folder / "vocabulary.json").read_bytes())
        ids: dict[str, Ids] = {s: np.memmap(folder / f"{s}.ids", ID, "r") for s in splits}
        spelled = folder / _UNKNOWN_FILE
        words = json.loads(spelled.read_bytes()) if spelled.exists() else ()
        checksum = stored["checksum"]
        return Corpus(
            vocabulary, ids, stored["unknown"], checksum, folder, words, overlap=stored["overlap"]
        )
    except (OSError, ValueError, KeyError):
        return None


def _encode(
    parts: dict[str, Part], data: DataConfig, splits: Sequence[str], folder: Path, spelled: bool
) -> None:
    """Writes a corpus to a folder.

    One pass over the text numbers the words as they come. A pass over those draft ids then
    renumbers them by frequency.
    """
    draft, seen = folder / "draft", Numbering()
    spans = _write_draft(parts, seen, draft)
    if "valid" in splits:
        _hold_out(spans, data, draft, parts["train"].name)
    about_overlap = _guard(spans, parts, draft) if is_guarded(data) else []

    words = seen.words
    del seen
    counts = np.zeros(len(words), np.int64)
    for chunk in _chunks(draft, spans["train"]):
        counts += np.bincount(chunk, minlength=len(words))
    vocabulary = Vocabulary.select(words, counts, data.min_count, data.max_vocabulary)
    if len(vocabulary) == 2:
        raise UserError(
            f"No word of {parts['train'].name} is left with data.min_count={data.min_count}. "
            "Lower it, or add text."
        )
    numbers = WordIds(vocabulary.words)
    final = numbers.encode(words)
    if spelled:
        (folder / _UNKNOWN_FILE).write_bytes(json.dumps(numbers.since(len(vocabulary))).encode())

    unknown = dict.fromkeys(splits, 0)
    for split in splits:
        with (folder / f"{split}.ids").open("wb") as file:
            for chunk in _chunks(draft, spans[split]):
                ids = final[chunk]
                unknown[split] += int((ids >= len(vocabulary)).sum())
                if split == "train" and not spelled:
                    ids = vocabulary.known(ids)
                file.write(ids.astype(ID).tobytes())
    draft.unlink()
    seal(folder, vocabulary, unknown, about_overlap)


def _write_draft(parts: dict[str, Part], seen: Numbering, draft: Path) -> dict[str, range]:
    """Writes the draft ids of all splits to one file, and returns where each split lies."""
    spans, stop = {}, 0
    with (
        draft.open("wb") as file,
        progress_bar("encoding", None, unit=" tokens", unit_scale=True, delay=1) as bar,
    ):
        for split in filter(parts.__contains__, SPLITS):
            start, has_words = stop, False
            for ids in seen.encode(parts[split].read()):
                file.write(ids.astype(ID).tobytes())
                stop += len(ids)
                has_words = has_words or bool(ids.any())
                bar.update(len(ids))
            if not has_words:
                raise UserError(
                    f"{parts[split].name} is empty. Give data.source some text for every split."
                )
            spans[split] = range(start, stop)
    return spans


def _hold_out(spans: dict[str, range], data: DataConfig, draft: Path, name: str) -> None:
    """Cuts each missing split from the end of `train`, at a line end if one is near."""
    total = len(spans["train"])
    for split, share in (("test", data.test_share), ("valid", data.valid_share)):
        if split in spans:
            continue
        size, stop = int(total * share), spans["train"].stop
        if size < 2:
            raise UserError(
                f"{name} is too short to split: data.{split}_share={share} of its {total} tokens "
                "is less than 2. Add text, raise the share, or give a folder of splits."
            )
        if data.guard_splits:
            size = min(max(size, 2 * overlap.LEAST_TOKENS), stop // 3)
        cut = stop - size
        near = range(cut - 1, cut + min(size // 2, _CHUNK - 1) - 1)
        ends = np.flatnonzero(next(_chunks(draft, near)) == 0)  # <eos> was numbered first.
        cut += int(ends[0]) if len(ends) else 0
        spans["train"], spans[split] = range(cut), range(cut, stop)


def _guard(spans: dict[str, range], parts: dict[str, Part], draft: Path) -> list[str]:
    """Takes the text of the splits that were cut from `train` out of it, and checks given ones.

    Returns:
        Lines on what it found.
    """
    held_out = [split for split in SPLITS if split in spans and split != "train"]
    for split in held_out:
        overlap.check_size(split, len(spans[split]))
    found = []
    if cut := [spans[split] for split in held_out if split not in parts]:
        held = (lines for span in cut for lines in _lines(draft, span))
        repeats = overlap.Overlap(held, overlap.OF_WORDS)
        dropped = [repeats.read(lines) for lines in _lines(draft, spans["train"])]
        if count := sum(int(block.sum()) for block in dropped):
            spans["train"] = _append_without(dropped, draft, spans["train"])
            overlap.check_left(parts["train"].name, len(spans["train"]), min(map(len, cut)))
            found.append(overlap.describe_dropped(count))
    for split in filter(parts.__contains__, held_out):
        train = _lines(draft, spans["train"])
        found.append(overlap.measure(split, _lines(draft, spans[split]), train, overlap.OF_WORDS))
    return found


def _append_without(dropped: list[overlap.Mask], draft: Path, span: range) -> range:
    """Copies a span to the draft's end without some of its lines, and returns where it lies."""
    start = draft.stat().st_size // ID.itemsize
    with draft.open("ab") as file:
        for lines, own in zip(_lines(draft, span), dropped, strict=True):
            file.write(lines.without(own).tobytes())
    return range(start, draft.stat().st_size // ID.itemsize)


def _lines(draft: Path, span: range) -> Iterator[overlap.Lines]:
    """Yields a span's lines. A very long one counts as several, so that a part can be shared."""
    for ids in _chunks(draft, span):
        line_ends = np.flatnonzero(ids == 0) + 1  # <eos> was numbered first.
        ends = np.union1d(line_ends, [0, len(ids)])
        long = np.flatnonzero(np.diff(ends) > _LONGEST_LINE)
        within = [np.arange(ends[line], ends[line + 1], _LONGEST_LINE) for line in long]
        yield overlap.Lines(ids, np.diff(np.unique(np.concatenate([ends, *within]))))


def _chunks(path: Path, span: range) -> Iterator[Ids]:
    for start in span[::_CHUNK]:
        yield np.fromfile(path, ID, min(_CHUNK, span.stop - start), offset=start * ID.itemsize)
