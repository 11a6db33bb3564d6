"""What `pdlm encoder train` and `pdlm tagger train` do."""

import os
from typing import Any

from pdlm.commands import require_kind
from pdlm.config import ENCODERS, TAGGERS, Config
from pdlm.data import corpus as corpora
from pdlm.encoders._bert_task import BertTask
from pdlm.encoders._elmo_task import ELMoTask
from pdlm.encoders._pieces import TOKENIZER_FILE, piece_corpus
from pdlm.encoders._tagger_task import TaggerTask, pretrained_encoder
from pdlm.encoders._treebank import ENCODER_FOLDER, VECTORS_COPY, treebank_for, with_copies
from pdlm.presets import for_tagger
from pdlm.runs.folder import RunFolder
from pdlm.training.launch import check_devices, resolved
from pdlm.training.run import fit_task
from pdlm.training.trainers import MakeTask

TASKS: dict[str, MakeTask] = {"elmo": ELMoTask, "bert": BertTask, "tagger": TaggerTask}


def corpus_for(config: Config) -> corpora.Corpus:
    """The corpus of any kind of run."""
    special = {"bert": piece_corpus, "tagger": treebank_for}
    return special.get(config.model.kind, corpora.corpus_for)(config)


def train(config: Config | str, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Pre-trains an encoder, or continues the run that `workdir` holds.

    Args:
        config: A `Config`, or a name that `load_config` takes: `elmo` or `bert`.
        workdir: The run folder.

    Returns:
        `{"valid": result, "test": result}` of the best checkpoint, as in `results.json`.
    """
    config = resolved(config)
    require_kind(config, ENCODERS)
    return _fit(config, RunFolder(workdir))


def train_tagger(config: Config | str, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains a part-of-speech tagger, or continues the run that `workdir` holds.

    Args:
        config: A `Config`, such as `load_config("characters", {"data.source": folder})`. The
            other presets are `words`, `tagger_elmo` and `tagger_bert`.
        workdir: The run folder.

    Returns:
        `{"valid": result, "test": result}` of the best checkpoint, as in `results.json`.
    """
    config = resolved(for_tagger(config) if isinstance(config, str) else config)
    require_kind(config, TAGGERS)
    return _fit(config, RunFolder(workdir))


def _fit(config: Config, folder: RunFolder) -> dict[str, Any]:
    folder.protect(ENCODER_FOLDER, VECTORS_COPY, TOKENIZER_FILE)
    check_devices(config)
    corpus = corpus_for(with_copies(config, folder))
    return fit_task(config, corpus, folder, TASKS[config.model.kind], pretrained_encoder)
