"""The language-model task: a recurrent model over contiguous streams."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import batching
from pdlm.data.corpus import Corpus
from pdlm.errors import UserError
from pdlm.evaluation.perplexity import measure
from pdlm.evaluation.readout import Readout
from pdlm.evaluation.scorer import Weights
from pdlm.models.awd_lstm import Carry
from pdlm.models.lstm import uniform
from pdlm.noise import Noise
from pdlm.objective import build_noise
from pdlm.parallel import Keys
from pdlm.training.task import Batch, Evaluation, Params, Prediction

_FOLLOWED = ("perplexity", "calibrated_perplexity", "counterpart_perplexity", "buckets")


def check_long_enough(config: Config, corpus: Corpus) -> None:
    """Refuses a text that cannot give each sequence of a batch two tokens."""
    tokens = len(corpus.splits["train"])
    if tokens < 2 * config.batch_size:
        raise UserError(
            f"data.source={config.data.source} is too short: it has {tokens} training tokens, and "
            f"batch_size={config.batch_size} needs {2 * config.batch_size}. Add text, or lower "
            "batch_size."
        )


def initial_bias(config: Config, counts: np.ndarray) -> Array:
    """The output bias before training, from the targets' counts."""
    counts = np.maximum(counts, 1)
    bias = np.log(counts / counts.sum()) if config.model.unigram_bias else np.zeros(len(counts))
    return jnp.asarray(bias, jnp.float32)


def initial_tables(
    key: Array, config: Config, counts: np.ndarray, names: Sequence[str], bound: float = 0.1
) -> dict[str, Array]:
    """The output bias, and the tables among "words" and "outputs" that `names` has."""
    keys = {"words": key, "outputs": jax.random.fold_in(key, 1)}
    shape = (len(counts), config.model.features)
    tables = {name: uniform(bound)(keys[name], shape) for name in names}
    return tables | {"bias": initial_bias(config, counts)}


def noise_for(config: Config, corpus: Corpus, counts: np.ndarray) -> Noise:
    """The configured noise, over words with these expected counts."""
    text = corpus.splits["train"]
    # Only a spelled corpus needs the copy that `known` makes.
    tokens = corpus.vocabulary.known(text) if corpus.unknown_words else text
    return build_noise(config.loss, counts, tokens)


class LanguageModelTask:
    """Predicts each word of a corpus from those before it. See `Task` for the methods."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self._config, self._corpus, self._vocabulary = config, corpus, corpus.vocabulary
        self._streams = batching.split_streams(
            corpus.splits["train"], config.batch_size, self._vocabulary.eos
        )
        self._counts = self._vocabulary.expected_counts(config.data.word_dropout)
        self._readout = Readout(config, self._vocabulary)
        self._readout.lexicon.ids.encode(corpus.unknown_words)
        self._model, self.output = self._readout.model, (self._readout.scorer.output, "bias")
        self.positions = None if config.random_windows else config.batch_size * config.window
        self.row_rates: dict[str, Any] = {}

    def init(self, key: Array) -> Params:
        table_key, model_key = jax.random.split(key)
        tables = initial_tables(table_key, self._config, self._counts, ["words", self.output[0]])
        window = self._readout.lexicon.spelled(batching.cut_window([self._streams[0]], 0, 1, 1))
        word, model = window.words[:, :-1], {}
        if characters := self._readout.characters:
            spelled = characters.init(jax.random.fold_in(model_key, 1), window.spellings)
            model["characters"] = spelled["params"]
        vectors = self._readout.inputs(model, tables["words"][word], window)
        carry = self._model.fresh_carry(1)
        model |= self._model.init(model_key, vectors, word, window.lengths, carry)["params"]
        return {"tables": tables, "model": model}

    def fresh_carry(self) -> Any:
        return self._model.fresh_carry(self._config.batch_size)

    def noise(self) -> Noise:
        return noise_for(self._config, self._corpus, self._counts)

    def steps(self, seed: int, epoch: int) -> int:
        return len(self._lengths(seed, epoch))

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        config, lengths = self._config, self._lengths(seed, epoch).tolist()
        shapes = (
            batching.padded_lengths(config.window) if config.random_windows else (config.window,)
        )
        start = sum(lengths[:cursor])
        for index, length in enumerate(lengths[cursor:], cursor):
            padded = next(n for n in shapes if n >= length)
            window = self._readout.lexicon.spelled(
                batching.cut_window(self._streams, start, length, padded)
            )
            self._drop_words(window.words, seed, epoch, index)
            rate = length / config.window if config.random_windows else 1.0
            yield Batch(window, np.full(config.batch_size, rate, np.float32))
            start += length

    def rows(self, examples: Any) -> dict[str, Array]:
        return {"words": examples.words[:, :-1]}

    def apply(
        self, model: Any, vectors: dict[str, Array], examples: Any, carry: Carry, keys: Keys
    ) -> Prediction:
        previous, targets = examples.words[:, :-1], examples.words[:, 1:]
        inputs = self._readout.inputs(model, vectors["words"], examples)
        reading: Any = self._model.apply(
            {"params": model}, inputs, previous, examples.lengths, carry, keys
        )
        weights = (jnp.arange(targets.shape[1]) < examples.lengths[:, None]).astype(jnp.float32)
        return Prediction(
            reading.hidden, targets, weights, previous, reading.penalty, reading.carry
        )

    def evaluate(self, weights: Weights, split: str) -> Evaluation:
        result = measure(self._readout, weights, self._corpus.splits[split], split)
        return Evaluation(result, {name: result[name] for name in _FOLLOWED})

    def _drop_words(self, words: np.ndarray, *place: int) -> None:
        """Applies word dropout in place, if it is on."""
        if self._config.data.word_dropout:
            self._vocabulary.drop(words, *place)

    def _lengths(self, seed: int, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, epoch]) if self._config.random_windows else None
        return batching.window_lengths(len(self._streams[0].ids), self._config.window, rng)
