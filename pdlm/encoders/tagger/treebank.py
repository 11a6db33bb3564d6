"""A treebank as a tagger's corpus: its files, its sentences and its tags."""

import collections
import copy
import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from pdlm.config import Config
from pdlm.data import (
    SPLITS,
    Corpus,
    Ids,
    Vocabulary,
    WordIds,
    WordTable,
    conllu,
    sources,
    text,
    vector_files,
)
from pdlm.encoders._encoder import open_network
from pdlm.encoders._network import Network
from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.system import files
from pdlm.training import located, read_vectors

ENCODER_FOLDER, VECTORS_COPY = "encoder", "pretrained.bin"
UNTAGGED = -1

_SHIPPED_AS = {"train": "train", "valid": "dev", "test": "test"}
_Sentences = list[list[conllu.Word]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Treebank(Corpus):
    """Its checksum covers the encoder and the vectors too, since the tagger depends on them."""

    sentences: dict[str, list[list[str]]]
    tags: tuple[str, ...]
    gold: dict[str, Ids]  # `UNTAGGED` for `_`, and past `tags` for one that training lacks
    other_tags: collections.Counter[str]  # those that are not UPOS, in any split
    network: Network | None
    vectors: WordTable | None

    def shortened(self, tokens: int) -> Corpus:
        return self  # Its splits are small, and a frozen encoder's vectors are cached by split.

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"tags": self.tags}

    def describe(self) -> str:
        if not self.other_tags:
            return super().describe()
        rarest = self.other_tags.most_common()[::-1][:5]  # A misspelling is rare.
        listed = ", ".join(f"{tag[:20]!r} ({count:,})" for tag, count in rarest)
        return (
            f"{super().describe()}\nNote: tags that are not UPOS count as classes of their own. "
            f"The rarest, with their counts: {listed}."
        )

    def attach_to(self, run: Path) -> None:
        if self.network and not _is_copy(run / ENCODER_FOLDER, self.network):
            files.remove(run / ENCODER_FOLDER)
            self.network.save(run / ENCODER_FOLDER)
        if self.vectors:
            vector_files.write(run / VECTORS_COPY, self.vectors.words, self.vectors.matrix)


def _is_copy(folder: Path, network: Network) -> bool:
    record = folder / "config.json"
    return record.exists() and network.fingerprint.encode() in record.read_bytes()


def with_copies(config: Config, folder: RunFolder) -> Config:
    """`config`, with the run's copies of its encoder and its vectors where those are gone."""
    if not (record := folder.find_record()):
        return config

    def source(given: str | None, stored: str | None, name: str) -> str | None:
        # A relative path that is gone was taken for a hub name, so it is not absolute yet.
        path, kept = located(given), (folder.path / name).absolute()
        is_gone = path and path == located(stored) and not Path(path).exists()
        return str(kept) if is_gone and kept.exists() else given

    config, old = copy.deepcopy(config), record.config
    config.tagger.encoder = source(config.tagger.encoder, old.tagger.encoder, ENCODER_FOLDER)
    config.model.vectors = source(config.model.vectors, old.model.vectors, VECTORS_COPY)
    return config


def treebank_for(config: Config) -> Treebank:
    """The corpus of a tagger's run."""
    parsed = _read_splits(config)
    forms = {s: [[word.form for word in words] for words in parsed[s]] for s in SPLITS}
    given = {s: [word.tag for words in parsed[s] for word in words] for s in SPLITS}
    as_token = functools.partial(text.as_token, data=config.data)
    tokens = {s: [as_token(form) for words in forms[s] for form in words] for s in SPLITS}

    counts = collections.Counter({text.EOS: 0})
    counts.update(tokens["train"])
    vocabulary = Vocabulary.select(
        list(counts),
        np.array(list(counts.values())),
        config.data.min_count,
        config.data.max_vocabulary,
    )
    numbers = WordIds(vocabulary.words)
    splits = {split: numbers.encode(tokens[split]) for split in SPLITS}
    tags = tuple(sorted(set(given["train"]) - {"_"}))
    tag_ids = {tag: index for index, tag in enumerate(tags)} | {"_": UNTAGGED}
    gold = {s: np.array([tag_ids.get(t, len(tags)) for t in given[s]], np.int32) for s in SPLITS}

    network = open_network(config.tagger.encoder) if config.tagger.encoder else None
    vectors = read_vectors(config, vocabulary)[0] if config.model.vectors else None
    described = [forms, given, network and network.fingerprint, vectors and vectors.words]
    digest = hashlib.sha256(json.dumps(described).encode())
    digest.update(np.ascontiguousarray(vectors.matrix).data if vectors else b"")
    return Treebank(
        vocabulary,
        splits,
        {split: int((ids >= len(vocabulary)).sum()) for split, ids in splits.items()},
        digest.hexdigest(),
        Path(config.data.source),
        sentences=forms,
        tags=tags,
        gold=gold,
        other_tags=collections.Counter(
            tag for s in SPLITS for tag in given[s] if tag != "_" and tag not in conllu.UPOS
        ),
        network=network,
        vectors=vectors,
    )


def _read_splits(config: Config) -> dict[str, _Sentences]:
    share = config.tagger.hold_out
    paths = {split: _path(config, split) for split in SPLITS if split != "valid" or not share}
    for split in paths.keys() - {"train"}:
        if paths[split].samefile(paths["train"]):
            raise UserError(
                f"{paths[split]} is both the train and the {split} split. Name another with "
                f"tagger.{split}" + ", or set tagger.hold_out=0.1" * (split == "valid") + "."
            )
    parsed = {split: list(conllu.read(path, config.data.encoding)) for split, path in paths.items()}
    if share:
        # Evenly spaced, since a treebank is sorted by genre.
        every = parsed["train"]
        is_held = np.diff(np.floor(np.arange(len(every) + 1) * share + 1e-9)) > 0
        parsed["train"] = [words for words, held in zip(every, is_held, strict=True) if not held]
        parsed["valid"] = [words for words, held in zip(every, is_held, strict=True) if held]
    for split in SPLITS:
        if all(word.tag == "_" for words in parsed[split] for word in words):
            place = paths.get(split, f"tagger.hold_out={share} of {paths['train']}")
            raise UserError(f"{place} has no word with a UPOS tag. Give more tagged sentences.")
    return parsed


def _path(config: Config, split: str) -> Path:
    source, named = Path(config.data.source), getattr(config.tagger, split)
    sources.require_treebank(config.data.source)
    if named:
        if not (path := source / Path(named).expanduser()).is_file():
            raise UserError(f"tagger.{split}={named} is no file in {source}. Check its name.")
        return path
    found = [p for p in sources.files_by_split(source)[split] if text.format_of(p) == "conllu"]
    if len(found) == 1:
        return found[0]
    has = f"several {split} files: {', '.join(path.name for path in found)}"
    raise UserError(
        f"data.source={source} has {has if found else f'no *-{_SHIPPED_AS[split]}.conllu'}. Name "
        f"one with tagger.{split}" + ", or set tagger.hold_out=0.1" * (split == "valid") + "."
    )
