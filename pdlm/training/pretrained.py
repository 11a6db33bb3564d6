"""Finding what was trained before, and starting a word table from its vectors."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from pdlm.config import Config
from pdlm.data import Corpus, Vocabulary, WordTable
from pdlm.errors import UserError
from pdlm.training.notes import tell
from pdlm.training.task import InitialValues
from pdlm.training.word_table import read_word_table


def located(path: str | None) -> str | None:
    """`model.vectors` as a path that holds in any working directory."""
    return path and str(Path(path).expanduser().absolute())


def located_model(name: str | None) -> str | None:
    """`tagger.encoder` likewise, unless it can only be a name on the hub."""
    if name is None or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return located(name)
    return located(name) if os.path.lexists(name.split("/")[0]) else name


class Lookup:
    """Finds a word among vectors: as it is written, or else in any case."""

    def __init__(self, words: Sequence[str], fold: Callable[[str], str] = str.lower) -> None:
        # In reverse, so that the first of several spellings, which is the most frequent, wins.
        rows = reversed(range(len(words)))
        self._exact = {unicodedata.normalize("NFC", words[row]): row for row in rows}
        self._fold, self._folded = fold, {fold(word): row for word, row in self._exact.items()}

    def __call__(self, words: Sequence[str]) -> np.ndarray:
        """Each word's row, or -1."""
        rows = [self._exact.get(word, self._folded.get(self._fold(word), -1)) for word in words]
        return np.array(rows, int)


def read_vectors(config: Config, vocabulary: Vocabulary) -> tuple[WordTable, np.ndarray]:
    """What `model.vectors` names, and the row that each word of the vocabulary has in it."""
    field, path = f"model.vectors={config.model.vectors}", Path(str(config.model.vectors))
    if not path.exists():
        raise UserError(f"{field} does not exist. Give a vector file or a run folder.")
    table = read_word_table(path, encoding=config.data.encoding, option="data.encoding")
    rows = Lookup(table.words)(vocabulary.words)
    if rows.max() < 0:
        raise UserError(f"{field} has none of the corpus's words. Give vectors of its language.")
    return table, rows


def rows_for(config: Config, corpus: Corpus) -> InitialValues | None:
    """The rows of the input table that `model.vectors` has."""
    if not config.model.vectors:
        return None
    (_, matrix, _), rows = read_vectors(config, corpus.vocabulary)
    if matrix.shape[1] != config.model.features:
        raise UserError(
            f"model.vectors={config.model.vectors} has {matrix.shape[1]} features, and "
            f"model.features={config.model.features}. Set model.features={matrix.shape[1]}."
        )
    (ids,) = np.nonzero(rows >= 0)
    tell(f"{len(ids):,} of {len(rows):,} words start from {config.model.vectors}.")
    return InitialValues({"words": (ids, matrix[rows[ids]])}, {})
