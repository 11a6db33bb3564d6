"""The one per-token readout, which perplexity, buckets and scoring all use."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm import parallel
from pdlm.config import Config
from pdlm.data.batching import Stream, cut_window
from pdlm.data.spelling import Lexicon
from pdlm.data.vocabulary import Vocabulary
from pdlm.evaluation.scorer import Scorer, TokenScores, Weights
from pdlm.models.awd_lstm import AWDLSTM, Carry
from pdlm.models.characters import SpellingEncoder
from pdlm.models.log_bilinear import LogBilinear

_WINDOW = 32
# A long text is read about this many tokens at a time, since each window lays out the weights anew.
_LONG_WINDOW_TOKENS = 8192


class Readout:
    """Scores streams of words by the full softmax, sharded over the devices."""

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self.config, self.vocabulary = config, vocabulary
        self.lexicon = Lexicon(vocabulary, config)
        speller = self.lexicon.speller
        self.characters = speller and SpellingEncoder(
            config.characters, speller.sizes, config.dtype
        )
        self.model: Any = (
            LogBilinear(config.model, config.window, config.dtype)
            if config.model.kind == "lbl"
            else AWDLSTM(config.model, config.dtype)
        )
        self.scorer = Scorer(config, "words" if config.model.tied else "outputs")
        self._sharded, self._sharded_tempered = (
            parallel.Sharded(functools.partial(self._read_window, read_block))
            for read_block in (self.scorer.read, self.scorer.read_tempered)
        )

    def __call__(
        self,
        weights: Weights,
        streams: Sequence[Stream],
        temperature: float = 1.0,
        on_tokens: Callable[[int], object] = lambda tokens: None,
    ) -> list[TokenScores]:
        """Reads up to `eval.streams` streams side by side, each from a fresh state."""
        values = self._read(self._sharded, weights, streams, temperature, on_tokens)
        return [TokenScores(*stream.T) for stream in values]

    def tempered(
        self, weights: Weights, streams: Sequence[Stream], temperatures: Sequence[float]
    ) -> list[np.ndarray]:
        """Each stream's raw log-probabilities, `[tokens, temperatures]`, in one pass."""
        return self._read(self._sharded_tempered, weights, streams, temperatures, lambda _: None)

    def _read(
        self,
        sharded: parallel.Sharded,
        weights: Weights,
        streams: Sequence[Stream],
        temperature: float | Sequence[float],
        on_tokens: Callable[[int], object],
    ) -> list[np.ndarray]:
        devices = parallel.device_count()
        rows = -(-self.config.eval.streams // devices) * devices
        padded = [*streams, *[Stream(0, np.zeros(0, np.int32))] * (rows - len(streams))]
        longest = max(len(stream.ids) for stream in streams)
        weights, carry, divisor = parallel.replicate(
            (weights, self.model.fresh_carry(rows), np.asarray(temperature, np.float32))
        )

        def launch() -> Iterator[tuple[slice, Array, int]]:
            nonlocal carry
            for start, length in _windows(longest, self.config.eval.streams):
                window = self.lexicon.spelled(cut_window(padded, start, length, length))
                carry, part = sharded((weights, carry, divisor), window)
                yield slice(start, start + length), part, int(window.lengths.sum())

        columns = len(divisor) if divisor.ndim else len(TokenScores._fields)
        values = np.empty((rows, longest + _WINDOW, columns), np.float32)
        for place, part, tokens in parallel.one_ahead(launch()):
            values[:, place] = part
            on_tokens(tokens)
        return [values[row, : len(stream.ids)] for row, stream in enumerate(streams)]

    def inputs(self, model: Any, vectors: Array, window: Any) -> Array:
        """The `vectors` of a window's words but the last, with what their spellings add."""
        if not self.characters:
            return vectors
        spelled: Any = self.characters.apply(
            {"params": model["characters"]}, window.spellings[:, :-1]
        )
        return jnp.concatenate([vectors, spelled], -1)

    def hidden(self, weights: Weights, window: Any, carry: Carry) -> tuple[Array, Carry]:
        """The hidden vector before each of a `SpelledWindow`'s targets, and the new carry."""
        model, words = weights.params["model"], window.words[:, :-1]
        vectors = self.inputs(model, weights.params["tables"]["words"][words], window)
        reading: Any = self.model.apply({"params": model}, vectors, words, window.lengths, carry)
        return reading.hidden, reading.carry

    def _read_window(
        self, read_block: Callable[..., Array], shared: tuple[Weights, Carry, Array], window: Any
    ) -> tuple[Carry, Array]:
        weights, carry, temperature = shared
        previous, targets = window.words[:, :-1], window.words[:, 1:]
        hidden, carry = self.hidden(weights, window, parallel.own_part(carry))
        values = self.scorer.in_blocks(read_block, weights, temperature, hidden, previous, targets)
        return parallel.gather((carry, values))


def _windows(total: int, streams: int) -> list[tuple[int, int]]:
    """The start and length of each window: long ones while they fit, then short ones."""
    long = max(_LONG_WINDOW_TOKENS // streams // _WINDOW, 1) * _WINDOW
    # A second length is a second compilation, which a short text would not repay.
    tail = total - total % long if total >= 4 * long else 0
    return [(start, long) for start in range(0, tail, long)] + [
        (start, _WINDOW) for start in range(tail, total, _WINDOW)
    ]
