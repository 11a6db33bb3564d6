"""BERT's examples: a stretch of pieces, perhaps with a false second half, and its masks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdlm.config import Config
from pdlm.data import Ids
from pdlm.encoders.bert.corpus import SPECIALS, WITHIN_WORD, SubwordCorpus

CHOSEN, MASKED, REPLACED = 0.15, 0.8, 0.1


class Masked(NamedTuple):
    """A batch of examples."""

    pieces: Ids  # [batch, window], corrupted
    segments: Ids  # [batch, window]
    lengths: Ids
    follows: Ids  # 1 if the second segment is the true one
    places: Ids  # [batch, slots] of the chosen pieces
    targets: Ids  # [batch, slots]
    counts: Ids  # of slots in use


class Examples:
    """Every piece of a split is in one chunk. A chunk's true and false forms are equally long."""

    def __init__(self, config: Config, corpus: SubwordCorpus, split: str) -> None:
        self._bert, self._window, self._training = config.bert, config.window, split == "train"
        self._text, self._starts = corpus.splits[split], corpus.starts[split]
        self._ordinary = len(corpus.vocabulary) - len(SPECIALS)
        self._pad, _, self._cls, self._sep, self._mask = range(
            self._ordinary, len(corpus.vocabulary)
        )
        self._size = config.window - 2 - config.bert.next_sentence
        self._cuts = self._find_cuts()
        # A false half starts as the true one does: within a sentence, or not.
        self._kinds = self._starts[self._cuts]
        self._alike = {kind: np.flatnonzero(self._kinds == kind) for kind in set(self._kinds)}

    def __len__(self) -> int:
        return -(-len(self._text) // self._size)

    def batch(self, chunks: Sequence[int], rows: int, seed: int, epoch: int) -> Masked:
        """Those chunks, and then empty rows."""
        slots = math.ceil(CHOSEN * self._size)
        shapes = [(self._window,)] * 2 + [()] * 2 + [(slots,)] * 2 + [()]
        batch = Masked(*(np.zeros((rows, *shape), np.int32) for shape in shapes))
        batch.pieces[:] = self._pad
        for row, chunk in enumerate(chunks):
            rng = np.random.default_rng([seed, epoch * (self._bert.masking == "dynamic"), chunk])
            spans, batch.follows[row] = self._spans(chunk, rng)
            pieces = np.concatenate([[self._cls], *([*self._text[s], self._sep] for s in spans)])
            starts = np.concatenate([[0], *([*self._starts[s], 0] for s in spans)])
            places = self._choose(pieces, starts, rng)
            batch.places[row, : len(places)], batch.counts[row] = places, len(places)
            batch.targets[row, : len(places)] = pieces[places]
            pieces[places] = self._corrupted(pieces[places], rng)
            batch.pieces[row, : len(pieces)], batch.lengths[row] = pieces, len(pieces)
            batch.segments[row, len(spans[0]) + 2 : len(pieces)] = 1
        return batch

    def _find_cuts(self) -> NDArray[np.int64]:
        """In the middle half of each chunk, the strongest boundary; of those, the most central."""
        firsts = np.arange(len(self)) * self._size
        sizes = np.minimum(len(self._text) - firsts, self._size)[:, None]
        offsets = np.arange(self._size)
        distances = np.abs(offsets - sizes // 2)
        levels = np.resize(self._starts, (len(self), self._size)).astype(np.int32)
        merit = np.where(distances <= sizes // 4, (1 + levels) * self._size - distances, 0)
        return firsts + merit.argmax(1)

    def _spans(self, chunk: int, rng: np.random.Generator) -> tuple[list[NDArray[np.int64]], int]:
        """The places in the text of each segment, and whether they are consecutive."""
        whole = np.arange(chunk * self._size, min((chunk + 1) * self._size, len(self._text)))
        if not self._bert.next_sentence:
            return [whole], 1
        cut = self._cuts[chunk]
        other = rng.choice(self._alike[self._kinds[chunk]]) if rng.random() < 0.5 else chunk
        second = (whole[whole >= cut] - cut + self._cuts[other]) % len(self._text)
        return [whole[whole < cut], second], int(other == chunk)

    def _choose(self, pieces: Ids, starts: Ids, rng: np.random.Generator) -> NDArray[np.int64]:
        """15% of the ordinary pieces, rounded at random so that this is their mean."""
        (places,) = np.nonzero(pieces < self._ordinary)
        budget = int(CHOSEN * len(places) + rng.random())
        if not self._bert.whole_word:
            return np.sort(rng.permutation(places)[:budget])
        words = np.split(places, np.flatnonzero(starts[places] != WITHIN_WORD))
        chosen: list[int] = []
        for index in rng.permutation(len(words)):
            if len(chosen) + len(words[index]) <= budget:
                chosen += words[index].tolist()
        return np.sort(np.array(chosen, np.int64))

    def _corrupted(self, pieces: Ids, rng: np.random.Generator) -> Ids:
        """Held-out pieces are all hidden: one that is kept would give itself away."""
        draws = rng.random(len(pieces)) * self._training
        others = rng.integers(self._ordinary, size=len(pieces))
        return np.select([draws < MASKED, draws < MASKED + REPLACED], [self._mask, others], pieces)
