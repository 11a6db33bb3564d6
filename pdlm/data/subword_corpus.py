"""A corpus for a language model on sub-words."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from pdlm import limits
from pdlm.config import BPE, DataConfig
from pdlm.data import cache, overlap, passages, sources
from pdlm.data.corpus import ID, Corpus, is_guarded, open_encoded, seal
from pdlm.data.examples import Example, Examples
from pdlm.data.passages import Passage, ReadPassages
from pdlm.data.sources import SPLITS, Part
from pdlm.data.subword_vocabulary import SubwordVocabulary
from pdlm.data.subwords import TOKENIZER_FILE
from pdlm.data.text_tokenizer import TextTokenizer, learn_bpe
from pdlm.errors import UserError
from pdlm.system import files, progress_bar

_BPE_SIZE, _LEAST_BPE_SIZE = 8000, 257  # The least has every byte, and the end of a text.
_SHOWN_CHARACTERS = 60
_WRITTEN_AT_ONCE = 256  # records, or parts of a file
_OFFSET = np.dtype("<i8")

Encode = Callable[[TextTokenizer, Iterable[Passage]], Iterator[Example]]


@dataclasses.dataclass(frozen=True)
class SubwordText(Corpus):
    """A corpus whose vocabulary is a tokenizer's. `Corpus` describes the methods."""

    vocabulary: SubwordVocabulary
    texts: Mapping[str, Examples] = dataclasses.field(kw_only=True)  # by split

    @property
    def has_records(self) -> bool:
        """Whether its training text is records, and not plain files."""
        return next(self.parts["train"].passages()).is_record

    def examples(self, split: str) -> Examples:
        return self.texts[split].head(len(self.splits[split]))  # It may have been shortened.

    def attach_to(self, run: Path) -> None:
        files.write_bytes(run / TOKENIZER_FILE, self.vocabulary.tokenizer.content.encode())

    def describe_parts(self) -> tuple[list[str], list[str]]:
        lines, notes = [], []
        for split in filter(self.parts.__contains__, SPLITS):
            part = self.parts[split]
            origin, first = part.origin(), next(passages.joined(part.passages()))
            prompt = (
                f"the prompt {first.prompt[:_SHOWN_CHARACTERS]!r}, then " if first.prompt else ""
            )
            lines += [f"{split}: {origin.summary}"]
            lines += [f"  starts: {prompt}{first.text[:_SHOWN_CHARACTERS]!r}"]
            notes += origin.notes
        return lines, notes


def load_subwords(
    data: DataConfig,
    tokenizer: TextTokenizer | None,
    is_new: bool,
    encode: Encode = TextTokenizer.read_passages,
) -> SubwordText:
    """Returns the corpus that `data` describes, in sub-words.

    Args:
        data: The text and its options.
        tokenizer: What cuts it. Without one, a BPE is learned from the training text.
        is_new: Whether the model starts from scratch, and so is not bound to the tokenizer's ways.
        encode: Turns a split into examples. `data.subword_encoding` names it in the cache.
    """
    data = sources.resolve(dataclasses.replace(data, tokenizer=BPE))  # All sub-words read alike.
    parts = sources.parts(data, SPLITS)
    for part in parts.values():
        _check_text(part, data)
    key = cache.key_of(parts, data)
    name = parts["train"].name

    @functools.cache
    def split_up() -> tuple[dict[str, ReadPassages], list[str]]:
        given = {split: part.passages for split, part in parts.items()}
        texts = passages.with_held_out(given, data, name)
        return passages.guarded(texts, given, name) if is_guarded(data) else (texts, [])

    def write(folder: Path) -> None:
        texts, about_overlap = split_up()
        vocabulary, unknown = _write(texts, chosen, encode, folder, name)
        for split in SPLITS[1:] if is_guarded(data) else ():
            overlap.check_size(split, (folder / f"{split}.ids").stat().st_size // ID.itemsize)
        seal(folder, vocabulary, unknown, about_overlap)

    def learn(folder: Path) -> None:
        texts, _ = split_up()
        learned = learn_bpe(texts["train"](), _bpe_size(data), data.min_count)
        stored = {"content": learned.content, "bos": learned.bos, "eos": learned.eos}
        files.write_json(folder / "bpe.json", stored)

    chosen = tokenizer or cache.cached(f"{key}-bpe", _read_bpe, learn)
    if is_new and data.lowercase:
        chosen = chosen.lower_casing()
    chosen = _with_start_of(next(parts["train"].passages()), chosen, data, is_new)
    described = json.dumps([key, *dataclasses.astuple(chosen)])
    found = cache.cached(
        hashlib.sha256(described.encode()).hexdigest()[:32],
        lambda folder: open_encoded(folder, SPLITS),
        write,
    )
    return SubwordText(
        SubwordVocabulary(chosen.words, found.vocabulary.counts, chosen),
        found.splits,
        found.unknown,
        found.checksum,
        found.folder,
        parts=parts,
        overlap=found.overlap,
        texts={split: _read(found, split) for split in SPLITS},
    )


def _with_start_of(
    first: Passage, tokenizer: TextTokenizer, data: DataConfig, is_new: bool
) -> TextTokenizer:
    """Returns a tokenizer that starts any later text as training starts those like `first`."""
    if not first.is_record:
        # Plain text would hardly teach a new model the start of a text.
        return tokenizer.after_line_end() if is_new else tokenizer
    if data.prompt_field is not None or tokenizer.starts_with_bos(tokenizer.encode(first.text).ids):
        return tokenizer
    # Each record follows the start token, so a prompt that begins like one must follow it too.
    return dataclasses.replace(tokenizer, adds_bos=True)


def _check_text(part: Part, data: DataConfig) -> None:
    first = next((one for one in part.passages() if one.text.strip()), None)
    if first is None:
        raise UserError(f"{part.name} is empty. Give data.source some text for every split.")
    if data.prompt_field is not None and not first.is_record:
        raise UserError(
            f"data.prompt_field={data.prompt_field} names a field of records, and {part.name} is "
            "plain text. Give JSON Lines, CSV or Parquet, or drop the field."
        )


def _bpe_size(data: DataConfig) -> int:
    size = data.max_vocabulary or _BPE_SIZE
    if not _LEAST_BPE_SIZE <= size <= limits.SUBWORDS:
        raise UserError(
            f"data.max_vocabulary={size} is not valid for data.tokenizer=bpe, which has a token "
            f"for every byte. Give one from {_LEAST_BPE_SIZE} to {limits.SUBWORDS:,}."
        )
    return size


def _read_bpe(folder: Path) -> TextTokenizer | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return TextTokenizer(**json.loads((folder / "bpe.json").read_bytes()))
    return None


def _write(
    texts: Mapping[str, ReadPassages],
    tokenizer: TextTokenizer,
    encode: Encode,
    folder: Path,
    name: str,
) -> tuple[SubwordVocabulary, dict[str, int]]:
    """Writes the splits. Returns the vocabulary with its counts, and each one's unknown tokens."""
    vocabulary = SubwordVocabulary.of(tokenizer)
    unknown = {}
    for split in SPLITS:
        counts = _write_split(encode(tokenizer, texts[split]()), len(vocabulary), folder / split)
        if not counts.any():
            raise UserError(f"The {split} split of {name} has no token. Add text.")
        unknown[split] = 0 if tokenizer.unk is None else int(counts[tokenizer.unk])
        if split == "train":
            vocabulary.counts[:] = counts
    return vocabulary, unknown


def _write_split(examples: Iterator[Example], rows: int, stem: Path) -> np.ndarray:
    """Writes a file for each field of `Examples`, and returns how often each id is a target."""
    counts = np.zeros(rows, np.int64)
    tokens = size = 0
    with (
        stem.with_suffix(".ids").open("wb") as ids,
        stem.with_suffix(".mask").open("wb") as mask,
        stem.with_suffix(".offsets").open("wb") as offsets,
        stem.with_suffix(".befores").open("wb") as befores,
        progress_bar("encoding", None, unit=" tokens", unit_scale=True, delay=1) as bar,
    ):
        while batch := list(itertools.islice(examples, _WRITTEN_AT_ONCE)):
            part = Examples.join(batch)
            ids.write(part.ids.astype(ID).tobytes())
            mask.write(part.mask.tobytes())
            offsets.write((tokens + part.offsets).astype(_OFFSET).tobytes())
            befores.write(part.befores.astype(ID).tobytes())
            counts += np.bincount(part.targets, minlength=rows)
            tokens += len(part.ids)
            size += part.size
            bar.update(len(part.ids))
    stem.with_suffix(".size").write_bytes(b"%d" % size)
    return counts


def _read(corpus: Corpus, split: str) -> Examples:
    stem = corpus.folder / split
    return Examples(
        corpus.splits[split],
        np.memmap(stem.with_suffix(".mask"), bool, "r"),
        np.fromfile(stem.with_suffix(".offsets"), _OFFSET),
        np.fromfile(stem.with_suffix(".befores"), ID),
        int(stem.with_suffix(".size").read_bytes()),
    )
