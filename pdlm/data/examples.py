"""Texts as a language model reads them: ids, a loss mask, and the offset of each text."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdlm.data.batching import Stream
from pdlm.data.vocabulary import Ids

Mask = NDArray[np.bool_]


class Example(NamedTuple):
    """One text. The model reads `before` and then `ids`, and predicts where `mask` is true."""

    # A start token, or else the text's own first token. `None` goes on from the example before,
    # as the parts of a long file do.
    before: int | None
    ids: Ids
    mask: Mask
    size: int = 0  # the bytes that the targets spell, if they are sub-words

    @property
    def targets(self) -> Ids:
        return self.ids[self.mask]


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Many texts, end to end. `Example` describes one."""

    ids: Ids  # [tokens]
    mask: Mask  # [tokens]
    offsets: NDArray[np.int64]  # [texts] where each starts in `ids`
    befores: Ids  # [texts]
    size: int = 0

    @classmethod
    def of_words(cls, ids: Ids, eos: int) -> "Examples":
        """Returns lines of words, which are all one text and all targets."""
        mask = np.broadcast_to(True, ids.shape)
        return cls(ids, mask, np.zeros(1, np.int64), np.array([eos], np.int32))

    @classmethod
    def join(cls, examples: Iterable[Example]) -> "Examples":
        """Returns some examples end to end."""
        parts = list(examples)
        offsets = np.cumsum([0, *(len(part.ids) for part in parts)], dtype=np.int64)
        firsts = [index for index, part in enumerate(parts) if part.before is not None]
        return cls(
            np.concatenate([np.zeros(0, np.int32), *(part.ids for part in parts)]),
            np.concatenate([np.zeros(0, bool), *(part.mask for part in parts)]),
            offsets[firsts],
            np.array([parts[index].before for index in firsts], np.int32),
            sum(part.size for part in parts),
        )

    @property
    def targets(self) -> Ids:
        """The tokens that are predicted."""
        return self.ids[self.mask]

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The positions that each text takes: the `window` that holds it whole."""
        return np.diff(self.offsets, append=len(self.ids))

    def streams(self) -> list[Stream]:
        """Returns each text by itself."""
        texts = np.split(np.asarray(self.ids), self.offsets)[1:]
        return list(map(Stream, self.befores.tolist(), texts))

    def head(self, tokens: int | None) -> "Examples":
        """Returns the first tokens, or with `None` all. Their `size` is an estimate."""
        ids = self.ids[:tokens]
        is_kept = self.offsets < len(ids)
        size = self.size * len(ids) // len(self.ids)
        return Examples(ids, self.mask[:tokens], self.offsets[is_kept], self.befores[is_kept], size)
