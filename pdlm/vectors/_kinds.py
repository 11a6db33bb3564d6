"""The kinds that give word vectors: skip-gram, CBOW and counts."""

import numpy as np

from pdlm.data import WordTable, vector_files
from pdlm.errors import UserError
from pdlm.runs import VECTORS_FILE, RunFolder
from pdlm.training import MakeTask, input_table, rows_for
from pdlm.vectors._inputs import corpus_for_counting, corpus_for_predicting
from pdlm.vectors._training import VectorKind, train
from pdlm.vectors._word2vec import CBOWTask, SkipGramTask

# Word vectors have no network, and hold no text out.
_NEVER_READ = (
    *("model.hidden", "model.layers", "model.tied", "model.row_dropout", "model.embedding_noise"),
    *("model.input_dropout", "model.hidden_dropout", "model.output_dropout"),
    *("model.weight_dropout", "model.activation_penalty", "model.temporal_penalty"),
    *("model.second_bias", "data.word_dropout", "data.valid_share", "data.test_share"),
    *("random_windows", "eval.", "monitor", "early_stopping"),
)
_ONLY_FOR_COUNTING = (
    "vectors.contexts",
    "vectors.weighting",
    "vectors.smoothing",
    "vectors.singular_power",
)
_ONLY_FOR_PREDICTING = (
    *("loss.", "optimizer.", "epochs", "max_steps", "batch_size", "accumulate"),
    *("model.unigram_bias", "model.output_scale", "model.vectors", "vectors.subsample"),
)


def _word_table(folder: RunFolder, limit: int | None) -> WordTable | None:
    """Returns a finished run's `vectors.txt`, and otherwise the table of its checkpoint."""
    if folder.find_results([]) and (folder.path / VECTORS_FILE).exists():
        vocabulary = folder.vocabulary()
        words, matrix = vector_files.read(folder.path / VECTORS_FILE, limit=limit)
        counts = dict(zip(vocabulary.words, vocabulary.counts.tolist(), strict=True))
        return WordTable(words, matrix, np.array([counts.get(word, 0) for word in words]))
    if not folder.checkpoints.steps():
        raise UserError(f"{folder.path} has no vectors yet. Let `pdlm vectors train` finish.")
    return input_table(folder, limit)


def _kind(name: str, task: MakeTask | None, ignores: tuple[str, ...]) -> VectorKind:
    return VectorKind(
        name,
        train=train,
        task=task,
        corpus=corpus_for_predicting if task else corpus_for_counting,
        initial_values=rows_for,
        word_table=_word_table,
        sections=("vectors",),
        ignores=(*_NEVER_READ, *ignores),
    )


VECTOR_KINDS = (
    _kind("skipgram", SkipGramTask, _ONLY_FOR_COUNTING),
    _kind("cbow", CBOWTask, _ONLY_FOR_COUNTING),
    _kind("counts", None, _ONLY_FOR_PREDICTING),
)
