"""Words with their vectors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdlm.data.vector_text import Matrix
from pdlm.data.vocabulary import Vocabulary


class WordTable(NamedTuple):
    words: list[str]
    matrix: Matrix
    counts: NDArray[np.int64] | None  # in training; a file has none


def of_words(vocabulary: Vocabulary, table: np.ndarray) -> WordTable:
    """A table less `<eos>` and `<unk>`, which are no words."""
    ids = np.setdiff1d(np.arange(len(vocabulary)), [vocabulary.eos, vocabulary.unk])
    return WordTable([vocabulary.words[i] for i in ids], table[ids], vocabulary.counts[ids])
