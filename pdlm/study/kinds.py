"""Running a point, whichever kind of model it has."""

from pathlib import Path
from typing import Any

from pdlm.config import WORD_VECTORS, Config
from pdlm.data.corpus import Corpus
from pdlm.errors import UserError
from pdlm.training import run
from pdlm.training.task import Task
from pdlm.vectors import _training, _word2vec


def gives_vectors(config: Config) -> bool:
    return config.model.kind in WORD_VECTORS


def require_validation(config: Config, needer: str) -> None:
    if gives_vectors(config):
        raise UserError(
            f"{needer} needs validation perplexities, and model.kind={config.model.kind} has none. "
            "Compare word vectors with `pdlm sweep --grid`, then `pdlm vectors evaluate` of its "
            "folder."
        )


def train(config: Config, workdir: Path) -> dict[str, Any]:
    return (_training.train if gives_vectors(config) else run.train)(config, workdir)


def task_for(config: Config, corpus: Corpus) -> Task:
    return (_word2vec.Word2VecTask if gives_vectors(config) else run.task_for)(config, corpus)
