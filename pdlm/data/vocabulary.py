"""Words and their ids, from the training text alone."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pdlm.data.text import EOS, LINE_END, UNK

if TYPE_CHECKING:
    from pdlm.data.examples import Examples

Ids = NDArray[np.int32]


class WordIds(dict[str, int]):
    """Ids by word. A new word gets the next id, so ids past a vocabulary's are unknown words."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__(zip(words, range(len(words)), strict=True))
        self[LINE_END] = self[EOS]

    def __missing__(self, word: str) -> int:
        self[word] = number = len(self) - 1
        return number

    def encode(self, tokens: Sequence[str]) -> Ids:
        """Returns the ids of some tokens, and numbers those that are new."""
        return np.fromiter(map(self.__getitem__, tokens), np.int32, len(tokens))

    def since(self, first: int) -> list[str]:
        """Returns the unknown words from id `first` on."""
        newest = itertools.islice(reversed(self), len(self) - 1 - first)
        return list(newest)[::-1]


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """Words by falling training count, ties in code-point order; `<eos>` and `<unk>` among them."""

    words: tuple[str, ...]
    counts: NDArray[np.int64]

    @classmethod
    def select(
        cls, words: Sequence[str], counts: NDArray[np.int64], min_count: int, most: int | None
    ) -> "Vocabulary":
        """Returns the vocabulary of the frequent words. `<unk>` takes the counts of the rest."""
        counted = dict(zip(words, counts.tolist(), strict=True))

        def rank(word: str) -> tuple[int, str]:
            return -counted[word], word

        frequent = [w for w in words if counted[w] >= min_count and w not in (EOS, UNK)]
        room = None if most is None else most - 2  # <eos> and <unk> take two places.
        kept = [*sorted(frequent, key=rank)[:room], EOS]
        counted[UNK] = int(counts.sum()) - sum(counted[word] for word in kept)
        kept = sorted([*kept, UNK], key=rank)
        return cls(tuple(kept), np.array([counted[word] for word in kept], np.int64))

    def __len__(self) -> int:
        return len(self.words)

    @property
    def bos(self) -> int:
        """The token that a text is read after."""
        return self.eos

    @functools.cached_property
    def eos(self) -> int:
        return self.words.index(EOS)

    @functools.cached_property
    def unk(self) -> int:
        return self.words.index(UNK)

    def known(self, ids: Ids) -> Ids:
        """Returns `ids` as a model reads them: with `<unk>` for each word that it lacks."""
        return np.where(ids < len(self), ids, np.int32(self.unk))

    def is_unknown(self, ids: Ids) -> NDArray[np.bool_]:
        return ids >= len(self)

    def ends_line(self, ids: Ids) -> NDArray[np.bool_]:
        return ids == self.eos

    def size_in_bytes(self, text: "Examples") -> int | None:
        """Returns the size of a text's targets in UTF-8, or `None` if any is an unknown word."""
        ids = text.ids
        counts = np.bincount(ids, minlength=len(self))
        if len(counts) > len(self):
            return None
        counts[self.eos] = 0
        # A space or a line end follows each word. Only a blank line's end is a byte of its own.
        words = sum(counts[i] * (len(self.words[i].encode()) + 1) for i in np.flatnonzero(counts))
        ends = ids == self.eos
        return int(words + ends[0] + np.sum(ends[1:] & ends[:-1]))

    @functools.cached_property
    def dropout_rates(self) -> NDArray[np.float64]:
        """How often word dropout reads each word as `<unk>`: 1/(1 + count)."""
        rates = 1 / (1 + self.counts)
        rates[[self.eos, self.unk]] = 0
        return rates

    def drop(self, ids: Ids, *place: int) -> None:
        """Applies word dropout in place, with the draws that belong to `place`."""
        draws = np.random.default_rng([*place, 1]).random(ids.shape)
        ids[draws < self.dropout_rates[ids]] = self.unk

    def expected_counts(self, word_dropout: bool | None) -> NDArray[np.float64]:
        """Returns the counts that an epoch's targets have on average."""
        dropped = self.counts * (self.dropout_rates if word_dropout else 0.0)
        counts = self.counts - dropped
        counts[self.unk] += dropped.sum()
        return counts

    def to_json(self) -> bytes:
        return json.dumps(
            {"words": self.words, "counts": self.counts.tolist()}, ensure_ascii=False
        ).encode()

    @classmethod
    def from_json(cls, content: bytes) -> "Vocabulary":
        stored = json.loads(content)
        return cls(tuple(stored["words"]), np.array(stored["counts"], np.int64))
