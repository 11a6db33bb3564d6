"""BERT's examples: a stretch of pieces, perhaps with a false second half, and its masks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdlm.config import Config
from pdlm.data import Ids
from pdlm.encoders.bert.corpus import SPECIALS, WITHIN_WORD, SubwordCorpus

CHOSEN = 0.15  # the share of pieces that are predicted
MASKED, REPLACED = 0.8, 0.1  # the shares of those that become `[MASK]`, and a random piece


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
    """Makes the examples of one split, one from each chunk of its pieces.

    With `bert.next_sentence`, a chunk is cut into two segments. Half of the time the second is
    false: it comes from another chunk, and is as long as the true one.
    """

    def __init__(self, config: Config, corpus: SubwordCorpus, split: str) -> None:
        self._bert, self._window = config.bert, config.window
        self._is_training = split == "train"
        self._text, self._starts = corpus.splits[split], corpus.starts[split]
        self._ordinary = len(corpus.vocabulary) - len(SPECIALS)  # The special ids come last.
        self._pad, _, self._cls, self._sep, self._mask = range(
            self._ordinary, len(corpus.vocabulary)
        )
        separators = 2 if config.bert.next_sentence else 1
        self._size = config.window - 1 - separators  # of a chunk, which follows `[CLS]`
        self._cuts = self._find_cuts()
        # A false half starts as the true one does: within a sentence, or not.
        self._boundaries = self._starts[self._cuts]
        self._chunks_by_boundary = {
            boundary: np.flatnonzero(self._boundaries == boundary)
            for boundary in set(self._boundaries)
        }

    def __len__(self) -> int:
        return math.ceil(len(self._text) / self._size)

    def batch(self, chunks: Sequence[int], rows: int, seed: int, epoch: int) -> Masked:
        """Returns a batch of `rows` examples: those chunks, and then empty rows."""
        slots = math.ceil(CHOSEN * self._size)
        batch = Masked(
            pieces=np.full((rows, self._window), self._pad, np.int32),
            segments=np.zeros((rows, self._window), np.int32),
            lengths=np.zeros(rows, np.int32),
            follows=np.zeros(rows, np.int32),
            places=np.zeros((rows, slots), np.int32),
            targets=np.zeros((rows, slots), np.int32),
            counts=np.zeros(rows, np.int32),
        )
        mask_epoch = epoch if self._bert.masking == "dynamic" else 0
        for row, chunk in enumerate(chunks):
            rng = np.random.default_rng([seed, mask_epoch, chunk])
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
        """Returns the place in the text where each chunk's second segment starts.

        It is the strongest boundary in the chunk's middle half, and of several the most central.
        """
        firsts = np.arange(len(self)) * self._size
        sizes = np.minimum(len(self._text) - firsts, self._size)[:, None]
        offsets = np.arange(self._size)
        distances = np.abs(offsets - sizes // 2)
        levels = np.resize(self._starts, (len(self), self._size)).astype(np.int32)
        merit = np.where(distances <= sizes // 4, (1 + levels) * self._size - distances, 0)
        return firsts + merit.argmax(1)

    def _spans(self, chunk: int, rng: np.random.Generator) -> tuple[list[NDArray[np.int64]], int]:
        """Returns each segment's places in the text, and 1 if the segments are consecutive."""
        whole = np.arange(chunk * self._size, min((chunk + 1) * self._size, len(self._text)))
        if not self._bert.next_sentence:
            return [whole], 1
        cut = self._cuts[chunk]
        alike = self._chunks_by_boundary[self._boundaries[chunk]]
        other = rng.choice(alike) if rng.random() < 0.5 else chunk
        second = (whole[whole >= cut] - cut + self._cuts[other]) % len(self._text)
        return [whole[whole < cut], second], int(other == chunk)

    def _choose(self, pieces: Ids, starts: Ids, rng: np.random.Generator) -> NDArray[np.int64]:
        """Returns the places to predict: on average, 15% of those of ordinary pieces."""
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
        """Returns what the model sees in place of the chosen pieces."""
        draws = rng.random(len(pieces))
        if not self._is_training:
            draws[:] = 0  # All are masked, since a piece that is kept would give itself away.
        others = rng.integers(self._ordinary, size=len(pieces))
        return np.select([draws < MASKED, draws < MASKED + REPLACED], [self._mask, others], pieces)
