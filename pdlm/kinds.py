"""The corpus, the task and the training of a config, whichever kind of model it has."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pdlm.commands import group_of
from pdlm.config import ENCODERS, LANGUAGE_MODELS, TAGGERS, WORD_VECTORS, Config
from pdlm.data.corpus import Corpus
from pdlm.encoders import _training as encoders
from pdlm.encoders._training import corpus_for
from pdlm.errors import UserError
from pdlm.training import run
from pdlm.training.launch import resolved
from pdlm.training.task import Task
from pdlm.vectors import _training as vectors
from pdlm.vectors._word2vec import Word2VecTask

_TRAIN: dict[tuple[str, ...], Callable[[Config, Path], dict[str, Any]]] = {
    LANGUAGE_MODELS: run.train,
    WORD_VECTORS: vectors.train,
    ENCODERS: encoders.train,
    TAGGERS: encoders.train_tagger,
}


def prepare(config: Config | str) -> dict[str, Any]:
    """Fetches and encodes a config's corpus into the cache, for machines without a network.

    A tagger's published encoder is fetched too.

    Returns:
        The corpus's `checksum` and `vocabulary` size, its `tokens` and `unknown` tokens
        by split, and the `folder` that holds it.
    """
    corpus = corpus_for(resolved(config))
    return corpus.summary() | {"folder": str(corpus.folder)}


def train(config: Config, workdir: Path) -> dict[str, Any]:
    return _TRAIN[group_of(config)](config, workdir)


def task_for(config: Config, corpus: Corpus) -> Task:
    if config.model.kind in WORD_VECTORS:
        return Word2VecTask(config, corpus)
    return encoders.TASKS.get(config.model.kind, run.task_for)(config, corpus)


def has_perplexity(config: Config) -> bool:
    return config.model.kind in LANGUAGE_MODELS


def require_perplexity(config: Config, needer: str) -> None:
    if not has_perplexity(config):
        then = ", then `pdlm vectors evaluate` of its folder" * (config.model.kind in WORD_VECTORS)
        raise UserError(
            f"{needer} needs validation perplexities, and model.kind={config.model.kind} has none. "
            f"Compare such runs with `pdlm sweep --grid`{then}."
        )
