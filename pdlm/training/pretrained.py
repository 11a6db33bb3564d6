"""Starting a word table from vectors that were trained before."""

import unicodedata
from pathlib import Path

import numpy as np

from pdlm.config import Config
from pdlm.data.vocabulary import Vocabulary
from pdlm.errors import UserError
from pdlm.runs.word_table import read_word_table
from pdlm.training.notes import tell
from pdlm.training.task import Given


def located(path: str | None) -> str | None:
    """`model.vectors` as a path that holds in any working directory."""
    return path and str(Path(path).expanduser().absolute())


def rows_for(config: Config, vocabulary: Vocabulary) -> Given:
    """The rows that `model.vectors` has: by the word as written, or else in any case."""
    if not config.model.vectors:
        return {}
    field, features = f"model.vectors={config.model.vectors}", config.model.features
    if not Path(config.model.vectors).exists():
        raise UserError(f"{field} does not exist. Give a vector file or a run folder.")
    words, matrix, _ = read_word_table(
        Path(config.model.vectors), encoding=config.data.encoding, option="data.encoding"
    )
    if matrix.shape[1] != features:
        raise UserError(
            f"{field} has {matrix.shape[1]} features, and model.features={features}. Set "
            f"model.features={matrix.shape[1]}."
        )
    # In reverse, so that the first of several spellings, which is the most frequent, wins.
    exact = {unicodedata.normalize("NFC", words[i]): i for i in reversed(range(len(words)))}
    folded = {word.lower(): row for word, row in exact.items()}
    rows = np.array([exact.get(w, folded.get(w.lower(), -1)) for w in vocabulary.words])
    (ids,) = np.nonzero(rows >= 0)
    if not len(ids):
        raise UserError(f"{field} has none of the corpus's words. Give vectors of its language.")
    tell(f"{len(ids):,} of {len(vocabulary):,} words start from {config.model.vectors}.")
    return {"words": (ids, matrix[rows[ids]])}
