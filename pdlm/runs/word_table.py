"""The word vectors that a file or any run folder holds."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pdlm.config import ENCODERS, WORD_VECTORS
from pdlm.data import vector_files
from pdlm.data.vector_text import Matrix
from pdlm.data.vocabulary import Vocabulary
from pdlm.errors import UserError
from pdlm.runs.folder import VECTORS_FILE, RunFolder


class WordTable(NamedTuple):
    words: list[str]
    matrix: Matrix
    counts: NDArray[np.int64] | None  # in training; a file has none


def of_words(vocabulary: Vocabulary, table: np.ndarray) -> WordTable:
    """A table less `<eos>` and `<unk>`, which are no words."""
    ids = np.setdiff1d(np.arange(len(vocabulary)), [vocabulary.eos, vocabulary.unk])
    return WordTable([vocabulary.words[i] for i in ids], table[ids], vocabulary.counts[ids])


def read_word_table(
    path: Path, *, limit: int | None = None, encoding: str = "utf-8", option: str = "--encoding"
) -> WordTable:
    """The first `limit` words. Of a run that has no `vectors.txt`, the best checkpoint's inputs."""
    if not path.is_dir():
        return WordTable(
            *vector_files.read(path, limit=limit, encoding=encoding, option=option), None
        )
    folder = RunFolder(path)
    if not (path / "config.json").exists():
        raise UserError(f"{path} holds no single run. Give a run's folder, or a vector file.")
    kind, vocabulary = folder.record().config.model.kind, folder.vocabulary()
    if kind in WORD_VECTORS and folder.find_results([]) and (path / VECTORS_FILE).exists():
        words, matrix = vector_files.read(path / VECTORS_FILE, limit=limit)
        counts = dict(zip(vocabulary.words, vocabulary.counts.tolist(), strict=True))
        return WordTable(words, matrix, np.array([counts.get(word, 0) for word in words]))
    if kind in WORD_VECTORS and not folder.checkpoints.steps():
        raise UserError(f"{path} has no vectors yet. Let `pdlm vectors train` finish.")
    table = folder.checkpoints.best().kept_params.get("tables", {}).get("words")
    if kind in ENCODERS or table is None:
        raise UserError(
            f"{path} (model.kind={kind}) has no table of words. Give another run or a vector "
            "file; `pdlm encoder encode` gives an encoder's vectors."
        )
    folder.check_vocabulary(vocabulary, len(table))
    words, matrix, own_counts = of_words(vocabulary, table)
    return WordTable(words[:limit], matrix[:limit], np.asarray(own_counts)[:limit])
