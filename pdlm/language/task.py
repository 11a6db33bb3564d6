"""The language-model task: any causal model, over contiguous streams."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pdlm.config import Config
from pdlm.data import Corpus, Ids, SpelledWindow, batching
from pdlm.errors import UserError
from pdlm.language.kind import LanguageKind
from pdlm.language.packed_readout import readout_for
from pdlm.language.perplexity import fit_temperature, measure, read_at, with_tempered
from pdlm.language.teacher import CausalTeacher, Inputs
from pdlm.models import Keys, ModelState, Params
from pdlm.noise import Noise
from pdlm.objective import NO_WORD, Context, reads_two_words
from pdlm.training import (
    CLEAN,
    Batch,
    Evaluation,
    Examples,
    Prediction,
    Results,
    Weights,
    initial_tables,
    noise_for,
    replacements,
)

_FOLLOWED = (
    "perplexity",
    "calibrated_perplexity",
    "known_perplexity",
    "counterpart_perplexity",
    "buckets",
)


def check_long_enough(config: Config, corpus: Corpus) -> None:
    """Refuses a text that cannot give each sequence of a batch two tokens."""
    tokens = len(corpus.splits["train"])
    if tokens < 2 * config.batch_size:
        raise UserError(
            f"data.source={config.data.source} is too short: it has {tokens} training tokens, and "
            f"batch_size={config.batch_size} needs {2 * config.batch_size}. Add text, or lower "
            "batch_size."
        )


class MarkedWindow(NamedTuple):
    """A `SpelledWindow` with wrong targets or with prompts. The model reads the true words."""

    words: Ids
    lengths: Ids
    spellings: Ids | None
    replacements: Ids  # [streams, time], as `training.replacements` gives them
    is_target: NDArray[np.bool_]  # [streams, time]


class LanguageModelTask:
    """Predicts each word of a corpus from those before it. See `Task` for the methods."""

    table_bound = 0.1  # The word tables start within this of 0.

    def __init__(self, config: Config, corpus: Corpus) -> None:
        check_long_enough(config, corpus)
        self._config, self._corpus, self._vocabulary = config, corpus, corpus.vocabulary
        self._train = corpus.examples("train")
        self._streams = batching.split_streams(
            self._train.ids, config.batch_size, self._vocabulary.bos
        )
        self._counts = self._vocabulary.expected_counts(config.data.word_dropout)
        self._readout = readout_for(config, self._vocabulary)
        self._network = self._readout.network
        self._network.lexicon.ids.encode(corpus.unknown_words)
        # Only then does the carry hold a word too, since checkpoints depend on its structure.
        self._carries_word = reads_two_words(config.loss)
        table = self._readout.scorer.output
        self.output = (table, "bias") if LanguageKind.of(config).has_output_bias else (table,)
        self.teacher = None
        if config.distill.teacher is not None:
            carries = bool(jax.tree.leaves(self.fresh_carry()))
            self.teacher = CausalTeacher(config, self.inputs, carries, len(self._vocabulary))
        self.positions = None if config.random_windows else config.batch_size * config.window
        self.row_rates: dict[str, np.ndarray] = {}
        self.module_rates: dict[str, float] = {}

    def init(self, key: Array) -> Params:
        table_key, model_key = jax.random.split(key)
        names = ["words", self.output[0]]
        tables = initial_tables(
            table_key, self._config.model, self._counts, names, self.table_bound
        )
        if "bias" not in self.output:
            del tables["bias"]
        return {"tables": tables, "model": self._network.init(model_key)}

    def fresh_carry(self) -> ModelState:
        size = self._config.batch_size
        state = self._network.initial_state(size)
        return (state, np.full(size, NO_WORD, np.int32)) if self._carries_word else state

    def noise(self) -> Noise:
        return noise_for(self._config.loss, self._corpus, self._counts)

    def steps(self, seed: int, epoch: int) -> int:
        return len(self._lengths(seed, epoch))

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        config, lengths = self._config, self._lengths(seed, epoch).tolist()
        shapes = (
            batching.padded_lengths(config.window) if config.random_windows else (config.window,)
        )
        start, wrong = sum(lengths[:cursor]), self._replacements(seed)
        for index, length in enumerate(lengths[cursor:], cursor):
            padded = next(n for n in shapes if n >= length)
            window = batching.cut_window(self._streams, start, length, padded)
            spelled = self._network.lexicon.spelled(window)
            self._drop_words(spelled.words, seed, epoch, index)
            rate = length / config.window if config.random_windows else 1.0
            rates = np.full(config.batch_size, rate, np.float32)
            if wrong is None and config.data.prompt_field is None:
                yield Batch(spelled, rates)
            else:
                is_target = self._cut(self._train.mask, start, length, padded).astype(bool)
                replaced = np.full(is_target.shape, CLEAN, np.int32)
                if wrong is not None:
                    replaced = self._cut(wrong, start, length, padded)
                yield Batch(MarkedWindow(*spelled, replaced, is_target), rates)
            start += length

    def inputs(self, examples: Examples) -> Inputs:
        """Returns the tokens that the model reads, which its teacher reads too."""
        words = jnp.asarray(examples.words[:, :-1])
        return Inputs(words, examples.lengths, None, words.shape[1])

    def rows(self, examples: Examples) -> dict[str, Array]:
        return {"words": self.inputs(examples).words}

    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: SpelledWindow,
        carry: ModelState,
        keys: Keys,
    ) -> Prediction:
        tokens = self._network.tokens(model, vectors["words"], examples, keys)
        state, before = carry if self._carries_word else (carry, NO_WORD)
        hidden, state, penalty = self._network.apply(model, tokens, state)
        context = Context.along(tokens.ids, before)
        carry = (state, context.before_next(tokens.lengths)) if self._carries_word else state
        targets = jnp.asarray(examples.words[:, 1:])
        counts = jnp.arange(targets.shape[1]) < tokens.lengths[:, None]
        if isinstance(examples, MarkedWindow):
            targets = jnp.where(examples.replacements == CLEAN, targets, examples.replacements)
            counts &= examples.is_target
        return Prediction(hidden, targets, counts.astype(jnp.float32), context, penalty, carry)

    def evaluate(self, weights: Weights, split: str) -> Evaluation:
        result, reading = measure(self._readout, weights, self._corpus.examples(split), split)
        return Evaluation(result, {name: result[name] for name in _FOLLOWED}, reading)

    def conclude(self, weights: Weights, evaluations: dict[str, Evaluation]) -> Results:
        """Fits the temperature on validation, and reads each split at it."""
        readout, examples = self._readout, self._corpus.examples
        fitted = fit_temperature(readout, weights, examples("valid"), evaluations["valid"].reading)
        results = {}
        for split, (result, _, reading) in evaluations.items():
            if fitted is None or split == "valid":
                reading = fitted
            elif fitted.temperature != reading.temperature:
                reading = read_at(readout, weights, examples(split), fitted.temperature)
            results[split] = with_tempered(result, reading)
        return results

    def _cut(self, values: np.ndarray, start: int, length: int, padded: int) -> Ids:
        """Returns a window's part of an array that has a value for each training token."""
        streams = batching.split_streams(values, self._config.batch_size, 0)
        return batching.cut_window(streams, start, length, padded).words[:, 1:]

    def _replacements(self, seed: int) -> Ids | None:
        """Returns what `replacements` gives for the training text, or `None` if it is clean."""
        if not self._config.corruption.share:
            return None
        targets = self._vocabulary.known(self._corpus.splits["train"])
        return replacements(self._config.corruption, targets, len(self._vocabulary), seed)

    def _drop_words(self, words: np.ndarray, *place: int) -> None:
        """Applies word dropout in place, if it is on."""
        if self._config.data.word_dropout:
            self._vocabulary.drop(words, *place)

    def _lengths(self, seed: int, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([seed, epoch]) if self._config.random_windows else None
        return batching.window_lengths(len(self._streams[0].ids), self._config.window, rng)
