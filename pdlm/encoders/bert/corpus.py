"""Learns a vocabulary of sub-words, and cuts a corpus into them."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pdlm.config import BertConfig, Config
from pdlm.data import (
    EOS,
    TOKENIZER_FILE,
    UNK,
    Corpus,
    Ids,
    SubwordTokenizer,
    Vocabulary,
    load_corpus,
)
from pdlm.system import files, library

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")  # the last ids of a trained vocabulary
WITHIN_WORD, WORD_START, SENTENCE_START = range(3)

_CONTINUING = "##"
_SENTENCE_ENDS = (EOS, ".", "!", "?")
_REPEATS = 4096  # of a word, in one line of the trainer's input


@dataclasses.dataclass(frozen=True, kw_only=True)
class SubwordCorpus(Corpus):
    """A corpus whose vocabulary and splits are sub-words. A line end has no sub-word."""

    pieces: SubwordTokenizer
    starts: dict[str, NDArray[np.int8]]  # for each token, whether a word or a sentence starts

    def attach_to(self, run: Path) -> None:
        files.write_bytes(run / TOKENIZER_FILE, self.pieces.content.encode())


def subword_corpus(config: Config) -> SubwordCorpus:
    """Returns the run's corpus, in sub-words that are learned from its training text."""
    every_word = dataclasses.replace(config.data, min_count=1, max_vocabulary=None)
    corpus = load_corpus(every_word, spelled=True)
    words = [*corpus.vocabulary.words, *corpus.unknown_words]
    counts = dict(zip(words, corpus.vocabulary.counts.tolist(), strict=False))
    del counts[EOS], counts[UNK]
    vocabulary, pieces = _learn(counts, config.bert)

    cut, unknown = pieces(words), vocabulary.words.index("[UNK]")
    cut[corpus.vocabulary.eos], cut[corpus.vocabulary.unk] = [], [unknown]
    ends = np.array([word.endswith(_SENTENCE_ENDS) for word in words])
    spelled = {split: _expanded(ids, cut, ends) for split, ids in corpus.splits.items()}
    splits = {split: ids for split, (ids, _) in spelled.items()}
    return SubwordCorpus(
        vocabulary,
        splits,
        {split: int((ids == unknown).sum()) for split, ids in splits.items()},
        hashlib.sha256(corpus.checksum.encode() + vocabulary.to_json()).hexdigest(),
        corpus.folder,
        parts=corpus.parts,
        overlap=corpus.overlap,
        pieces=pieces,
        starts={split: starts for split, (_, starts) in spelled.items()},
    )


def _expanded(
    words: Ids, cut: Sequence[list[int]], ends: NDArray[np.bool_]
) -> tuple[Ids, NDArray[np.int8]]:
    """Returns the sub-words of a text, and for each whether it starts a word or a sentence.

    Args:
        words: The text, as word ids.
        cut: The sub-words of each word id.
        ends: Whether each word id ends a sentence.
    """
    flat = np.array([piece for word in cut for piece in word], np.int32)
    sizes = np.array([len(word) for word in cut])
    each = sizes[words]  # how many sub-words each word of the text has
    sources = (np.cumsum(sizes) - sizes)[words]  # where they start in `flat`
    places = np.cumsum(each) - each  # and where in the result
    ids = flat[np.repeat(sources - places, each) + np.arange(each.sum())]
    starts = np.full(len(ids), WITHIN_WORD, np.int8)
    after_end = np.append(True, ends[words[:-1]])
    starts[places[each > 0]] = np.where(after_end, SENTENCE_START, WORD_START)[each > 0]
    return ids, starts


def _learn(counts: Mapping[str, int], config: BertConfig) -> tuple[Vocabulary, SubwordTokenizer]:
    """Returns the sub-words by falling count, followed by the special ones, and their tokenizer."""
    tokenizers = library("tokenizers")
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    # The library numbers these in hash order and breaks ties by number, unless it is given them.
    parts = (part for word in counts for part, _ in learner.pre_tokenizer.pre_tokenize_str(word))
    continuing = sorted({_CONTINUING + character for part in parts for character in part[1:]})
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=max(config.pieces - len(SPECIALS), 1),
        special_tokens=continuing,
        continuing_subword_prefix=_CONTINUING,
        show_progress=False,
    )
    learner.train_from_iterator(_lines(counts), trainer)
    learned = json.loads(learner.to_str())["model"]

    names, merges = sorted(learned["vocab"]), [tuple(pair) for pair in learned["merges"]]
    totals = np.zeros(len(names) + len(SPECIALS), np.int64)
    cut = _built(names, merges, config)(list(counts))
    for ids, count in zip(cut, counts.values(), strict=True):
        np.add.at(totals, ids, count)
    order = np.argsort(-totals[: len(names)], kind="stable")
    names = [names[index] for index in order]
    vocabulary = Vocabulary((*names, *SPECIALS), np.pad(totals[order], (0, len(SPECIALS))))
    return vocabulary, _built(names, merges, config)


def _lines(counts: Mapping[str, int]) -> Iterator[str]:
    for word, count in counts.items():
        for done in range(0, count, _REPEATS):
            yield f"{word} " * min(count - done, _REPEATS)


def _built(
    names: Sequence[str], merges: Sequence[tuple[str, str]], config: BertConfig
) -> SubwordTokenizer:
    """Returns the tokenizer of a learned vocabulary.

    As in the library's own trainers, WordPiece is BPE's vocabulary, matched longest first.
    """
    tokenizers = library("tokenizers")
    ids = {name: number for number, name in enumerate([*names, *SPECIALS])}
    options = {"unk_token": "[UNK]", "continuing_subword_prefix": _CONTINUING}
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, **options)
        if config.tokenizer == "bpe"
        else tokenizers.models.WordPiece(ids, **options)
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(
        ("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"])
    )
    return SubwordTokenizer(tokenizer.to_str())
