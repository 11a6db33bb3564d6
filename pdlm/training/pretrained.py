"""Locates pretrained vectors and encoders, and starts an input table from such vectors."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from pdlm.config import BPE, WORDS, Config, find
from pdlm.data import Corpus, Vocabulary, WordTable
from pdlm.errors import UserError
from pdlm.training.notes import tell
from pdlm.training.task import InitialValues
from pdlm.training.word_table import read_word_table


def located(path: str | None) -> str | None:
    """Returns the path made absolute, so that it is valid in any working directory."""
    return path and str(Path(path).expanduser().absolute())


def located_model(name: str | None) -> str | None:
    """Returns a model's path made absolute. A name on the model hub is returned as it is."""
    if name is None or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return located(name)
    return located(name) if os.path.lexists(name.split("/")[0]) else name


def locate_sources(config: Config, stored: Config | None = None) -> None:
    """Locates the models that a language model takes its weights, tokenizer or targets from.

    A folder that the `stored` run began from is no name on the hub, even if it is gone.
    """
    for name in ("init_from", "distill.teacher", "data.tokenizer"):
        field = find(config, name)
        if name != "data.tokenizer" or field.value not in (WORDS, BPE):
            was_folder = stored and located(field.value) == find(stored, name).value
            field.assign((located if was_folder else located_model)(field.value))


def _lower_case(word: str) -> str:
    """Returns a word in lower case. Turkish İ gives i, where `str.lower` adds a second dot."""
    return word.lower().replace("i\N{COMBINING DOT ABOVE}", "i")


class Lookup:
    """Finds a word among vectors: as it is written, or else in any case."""

    def __init__(self, words: Sequence[str], fold: Callable[[str], str] = _lower_case) -> None:
        # In reverse, so that the first of several spellings, which is the most frequent, wins.
        rows = reversed(range(len(words)))
        self._exact = {unicodedata.normalize("NFC", words[row]): row for row in rows}
        self._fold = fold
        self._folded = {fold(word): row for word, row in self._exact.items()}

    def __call__(self, words: Sequence[str]) -> np.ndarray:
        """Returns each word's row, or -1 for a word that has no vector."""
        rows = [self._exact.get(word, self._folded.get(self._fold(word), -1)) for word in words]
        return np.array(rows, int)


def read_vectors(config: Config, vocabulary: Vocabulary) -> tuple[WordTable, np.ndarray]:
    """Returns the table that `model.vectors` names, and each vocabulary word's row in it."""
    field = f"model.vectors={config.model.vectors}"
    path = Path(str(config.model.vectors))
    if not path.exists():
        raise UserError(f"{field} does not exist. Give a vector file or a run folder.")
    table = read_word_table(path, option="--encoding of `pdlm vectors export`")
    rows = Lookup(table.words)(vocabulary.words)
    if rows.max() < 0:
        raise UserError(f"{field} has none of the corpus's words. Give vectors of its language.")
    return table, rows


def rows_for(config: Config, corpus: Corpus) -> InitialValues | None:
    """Returns the rows of the input table that start from `model.vectors`, if that is set."""
    if not config.model.vectors:
        return None
    table, rows = read_vectors(config, corpus.vocabulary)
    matrix = table.matrix
    if matrix.shape[1] != config.model.features:
        raise UserError(
            f"model.vectors={config.model.vectors} has {matrix.shape[1]} features, and "
            f"model.features={config.model.features}. Set model.features={matrix.shape[1]}."
        )
    ids = np.flatnonzero(rows >= 0)
    tell(f"{len(ids):,} of {len(rows):,} words start from {config.model.vectors}.")
    return InitialValues({"words": (ids, matrix[rows[ids]])}, {})
