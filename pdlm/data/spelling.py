"""Words as the ids of their characters and affixes.

The ids follow from the vocabulary and are not stored, so checkpoints depend on these rules.
"""

import collections
from collections.abc import Iterable, Sequence

import numpy as np

from pdlm.config import CharactersConfig
from pdlm.data.batching import SpelledWindow, Window
from pdlm.data.vocabulary import Ids, Vocabulary, WordIds

_START, _END, _UNKNOWN = 1, 2, 3  # 0 is padding.


class Speller:
    """Turns words into spellings.

    A spelling has `length + 2` places for the characters and the word's two ends, and then a place
    for each prefix and each suffix.
    """

    def __init__(self, words: Sequence[str], config: CharactersConfig) -> None:
        self._config = config
        self._characters = _numbered(map(set, words), _UNKNOWN + 1)
        self._affixes = _numbered((filter(None, self._affixes_of(word)) for word in words), 1)
        self.sizes = (_UNKNOWN + 1 + len(self._characters), 1 + len(self._affixes))

    def __call__(self, words: Sequence[str]) -> Ids:
        """Returns `[words, symbols]`. An affix that is unknown, or as long as its word, is 0."""
        length = self._config.length
        spellings = np.zeros((len(words), length + 2 + 2 * self._config.affixes), np.int32)
        for row, word in zip(spellings, words, strict=True):
            kept = word if len(word) <= length else word[: length // 2] + word[-length // 2 :]
            ids = [self._characters.get(character, _UNKNOWN) for character in kept]
            row[: len(ids) + 2] = [_START, *ids, _END]
            row[length + 2 :] = [self._affixes.get(affix, 0) for affix in self._affixes_of(word)]
        return spellings

    def _affixes_of(self, word: str) -> list[str]:
        word, sizes = word.lower(), range(1, self._config.affixes + 1)
        prefixes = [f"<{word[:n]}" if n < len(word) else "" for n in sizes]
        suffixes = [f">{word[-n:]}" if n < len(word) else "" for n in sizes]
        return prefixes + suffixes


def _numbered(of_each_word: Iterable[Iterable[str]], first: int) -> dict[str, int]:
    """Returns ids for the characters or affixes that at least two words have.

    The others are read as unknown, so that training meets the unknown id too.
    """
    counts = collections.Counter(part for parts in of_each_word for part in parts)
    shared = sorted(part for part, count in counts.items() if count > 1)
    return {part: number for number, part in enumerate(shared, first)}


class Lexicon:
    """The ids of a vocabulary and of the unknown words met since, and all their spellings."""

    def __init__(self, vocabulary: Vocabulary, characters: CharactersConfig | None) -> None:
        """`characters` is `None` for a model that reads no spellings."""
        self.vocabulary, self.ids = vocabulary, WordIds(vocabulary.words)
        self.speller = Speller(vocabulary.words, characters) if characters else None
        self._table = self.speller(vocabulary.words) if self.speller else np.zeros(0, np.int32)

    def spellings(self, ids: Ids) -> Ids | None:
        """Returns `[..., symbols]`, or `None` for a model that reads no spellings."""
        if not self.speller:
            return None
        if new := self.ids.since(len(self._table)):
            self._table = np.concatenate([self._table, self.speller(new)])
        return self._table[ids]

    def spelled(self, window: Window) -> SpelledWindow:
        """Returns a window with `<unk>` for unknown words, and with every word's spelling."""
        known = self.vocabulary.known(window.words)
        return SpelledWindow(known, window.lengths, self.spellings(window.words))
