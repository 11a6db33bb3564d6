"""The tasks of Mikolov et al. 2013: skip-gram and the continuous bag of words."""

import abc
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Corpus, Ids
from pdlm.models import Keys, Params, uniform
from pdlm.noise import Noise
from pdlm.objective import build_noise
from pdlm.training import Batch, Prediction, Weights, initial_bias

STRETCH = 32  # centre words in an example, whose windows share the rows that they read
_BLOCK = 2**22  # tokens that are thinned out and shuffled together; no window spans two blocks
_FASTEST_SHARE = 0.002


class Stretches(NamedTuple):
    """Consecutive words of the thinned text."""

    words: Any  # [batch, window + STRETCH + window]
    before: Any  # [batch, STRETCH] how far each centre's context reaches; 0 for padding
    after: Any


def keep_rates(counts: np.ndarray, subsample: float) -> np.ndarray:
    """The share of each word's tokens that the word2vec tool keeps."""
    ratio = subsample * counts.sum() / np.maximum(counts, 1)
    return np.minimum(np.sqrt(ratio) + ratio, 1) if subsample else np.ones(len(counts))


def _within_reach(examples: Stretches, offsets: Array) -> Array:
    """`[batch, STRETCH, offsets]`: 1 where the word at that offset is in the centre's context."""
    near = (-examples.before[..., None] <= offsets) & (offsets <= examples.after[..., None])
    return (near & (offsets != 0)).astype(jnp.float32)


class Word2VecTask(abc.ABC):
    """What skip-gram and CBOW share: their tables and their batches. See `Task` for the methods."""

    output = ("outputs", "bias")

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self._config, self._vocabulary = config, corpus.vocabulary
        self._text, self._window = np.asarray(corpus.splits["train"]), config.window
        self.positions: int | None = config.batch_size * STRETCH
        # Line ends and rare words are neither centres, contexts nor noise.
        self._counts = self._vocabulary.counts.copy()
        self._counts[[self._vocabulary.eos, self._vocabulary.unk]] = 0
        self._keep = keep_rates(self._counts, config.vectors.subsample) * (self._counts > 0)
        self.row_rates = dict.fromkeys(("words", *self.output), self._damping())
        self.module_rates: dict[str, float] = {}
        self._block_steps = functools.cache(self._count_steps)

    def init(self, key: Array) -> Params:
        shape = (len(self._vocabulary), self._config.model.features)
        tables = {
            "words": uniform(1 / shape[1])(key, shape),
            "outputs": jnp.zeros(shape),
            "bias": initial_bias(self._config.model, self._counts * self._keep),
        }
        return {"tables": tables, "model": {}}

    def fresh_carry(self) -> Any:
        return ()

    def noise(self) -> Noise:
        return build_noise(self._config.loss, self._counts, self._text)

    def steps(self, seed: int, epoch: int) -> int:
        return sum(self._block_steps(seed, epoch, start) for start in self._starts)

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        size = self._config.batch_size
        for start in self._starts:
            steps = self._block_steps(seed, epoch, start)
            if cursor < steps:
                stretches = self._stretches(seed, epoch, start)
                for first in range(cursor * size, steps * size, size):
                    own = Stretches(*(x[first : first + size] for x in stretches))
                    yield Batch(own, np.ones(size, np.float32))
            cursor = max(cursor - steps, 0)

    @abc.abstractmethod
    def rows(self, examples: Stretches) -> dict[str, Array]: ...

    @abc.abstractmethod
    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: Stretches,
        carry: object,
        keys: Keys,
    ) -> Prediction: ...

    def evaluate(self, weights: Weights, split: str) -> None:
        return None

    @property
    def _starts(self) -> range:
        return range(0, len(self._text), _BLOCK)

    def _damping(self) -> np.ndarray:
        """Slows a word that is read more often than `_FASTEST_SHARE` down to that word's pace.

        The word2vec tool updates after each pair. A batch adds up the steps of all its pairs, and
        would overshoot on frequent words, or on every word of a small vocabulary.
        """
        kept = self._counts * self._keep
        shares = np.maximum(kept / max(kept.sum(), 1), np.exp(self.noise().log_q))
        return _FASTEST_SHARE / np.maximum(shares, _FASTEST_SHARE)

    def _centres(self, examples: Stretches) -> Array:
        return examples.words[:, self._window : -self._window]

    def _thinned(self, seed: int, epoch: int, start: int) -> tuple[Ids, np.ndarray]:
        """A block, and which of its tokens this epoch keeps."""
        block = self._text[start : start + _BLOCK]
        draws = np.random.default_rng([seed, epoch, start]).random(len(block), np.float32)
        return block, draws < self._keep[block]

    def _count_steps(self, seed: int, epoch: int, start: int) -> int:
        kept = int(self._thinned(seed, epoch, start)[1].sum())
        return max(-(-kept // (self._config.batch_size * STRETCH)), 1)

    def _stretches(self, seed: int, epoch: int, start: int) -> Stretches:
        block, kept = self._thinned(seed, epoch, start)
        rng, window = np.random.default_rng([seed, epoch, start, 1]), self._window
        words, lines = block[kept], np.cumsum(block == self._vocabulary.eos, dtype=np.int32)[kept]
        lengths = np.bincount(lines).astype(np.int32)
        after = np.cumsum(lengths, dtype=np.int32)[lines] - np.arange(1, len(words) + 1, dtype="i4")
        widths = rng.integers(1, window + 1, len(words), np.int32)
        reaches = np.minimum(widths, lengths[lines] - 1 - after), np.minimum(widths, after)

        count = self._block_steps(seed, epoch, start) * self._config.batch_size
        spare, order = count * STRETCH - len(words), rng.permutation(count)
        padded = np.pad(words, (window, spare + window))
        wide = np.lib.stride_tricks.sliding_window_view(padded, STRETCH + 2 * window)[::STRETCH]
        before, after = (np.pad(x, (0, spare)).reshape(count, STRETCH)[order] for x in reaches)
        return Stretches(wide[order], before, after)


class SkipGramTask(Word2VecTask):
    """Predicts each of a word's neighbours from the word."""

    def rows(self, examples: Stretches) -> dict[str, Array]:
        return {"words": self._centres(examples)}

    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: Stretches,
        carry: object,
        keys: Keys,
    ) -> Prediction:
        weights = _within_reach(examples, jnp.arange(-self._window, self._window + 1))
        centres = self._centres(examples)
        return Prediction(vectors["words"], examples.words, weights, centres, jnp.zeros(()), ())


class CBOWTask(Word2VecTask):
    """Predicts a word from the mean of its neighbours."""

    def rows(self, examples: Stretches) -> dict[str, Array]:
        return {"words": examples.words}

    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: Stretches,
        carry: object,
        keys: Keys,
    ) -> Prediction:
        places = jnp.arange(examples.words.shape[1]) - self._window
        bags = _within_reach(examples, places - jnp.arange(STRETCH)[:, None])
        sizes = bags.sum(-1)
        hidden = (bags / jnp.maximum(sizes, 1)[..., None]) @ vectors["words"]
        centres = self._centres(examples)
        previous = examples.words[:, self._window - 1 :][:, :STRETCH]
        return Prediction(hidden, centres, jnp.minimum(sizes, 1), previous, jnp.zeros(()), ())
