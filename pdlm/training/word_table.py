"""Reads the word vectors that a file or any run folder holds."""

from pathlib import Path

import numpy as np

from pdlm.data import WordTable, of_words, vector_files
from pdlm.errors import UserError
from pdlm.runs import RunFolder
from pdlm.training.kind import Kind


def read_word_table(
    path: Path, *, limit: int | None = None, encoding: str = "utf-8", option: str = "--encoding"
) -> WordTable:
    """Returns the first `limit` words of a vector file or a run, with their vectors."""
    if not path.is_dir():
        words, matrix = vector_files.read(path, limit=limit, encoding=encoding, option=option)
        return WordTable(words, matrix, None)
    if not (path / "config.json").exists():
        raise UserError(f"{path} holds no single run. Give a run's folder, or a vector file.")
    folder = RunFolder(path)
    kind = Kind.of(folder.record().config)
    if (table := kind.word_table(folder, limit)) is None:
        raise UserError(
            f"{path} (model.kind={kind.name}) has no table of words. Give another run or a vector "
            "file; `pdlm encoder encode` gives an encoder's vectors."
        )
    return table


def input_table(folder: RunFolder, limit: int | None) -> WordTable | None:
    """Returns the input table of a run's best checkpoint, or `None` if the model has none."""
    vocabulary = folder.vocabulary()
    table = folder.checkpoints.best().kept_params.get("tables", {}).get("words")
    if table is None:
        return None
    folder.check_vocabulary(vocabulary, len(table))
    words, matrix, counts = of_words(vocabulary, table)
    return WordTable(words[:limit], matrix[:limit], np.asarray(counts)[:limit])
