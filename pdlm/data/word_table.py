"""Words with their vectors."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdlm.data.vector_text import Matrix
from pdlm.data.vocabulary import Vocabulary


class WordTable(NamedTuple):
    """Words, most frequent first, with one row of `matrix` for each."""

    words: list[str]
    matrix: Matrix
    counts: NDArray[np.int64] | None  # in the training text; a vector file has none


def of_words(vocabulary: Vocabulary, table: np.ndarray) -> WordTable:
    """Returns a model's table without the rows of `<eos>` and `<unk>`, which are not words."""
    ids = np.setdiff1d(np.arange(len(vocabulary)), [vocabulary.eos, vocabulary.unk])
    return WordTable([vocabulary.words[i] for i in ids], table[ids], vocabulary.counts[ids])
