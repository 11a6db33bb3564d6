"""The one per-token readout, which perplexity, buckets and scoring all use."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm import losses, parallel
from pdlm.config import Config
from pdlm.data.batching import Stream, Window, cut_window
from pdlm.data.vocabulary import Vocabulary
from pdlm.models.awd_lstm import AWDLSTM, Carry
from pdlm.models.log_bilinear import LogBilinear
from pdlm.noise import Noise
from pdlm.objective import Objective, scores

_WINDOW = 32
# A long text is read about this many tokens at a time, since each window lays out the weights anew.
_LONG_WINDOW_TOKENS = 8192
_BLOCK_SCORES = 2**23


class Weights(NamedTuple):
    """Everything learned or drawn up that reading a model takes."""

    params: dict[str, Any]
    noise: Noise
    power: Array


class TokenScores(NamedTuple):
    """One value for each token of a stream."""

    log_prob: np.ndarray
    calibrated_log_prob: np.ndarray
    exact_loss: np.ndarray


class Readout:
    """Scores streams of words by the full softmax, sharded over the devices."""

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self.config, self.vocabulary = config, vocabulary
        self.model: Any = (
            LogBilinear(config.model, config.window, config.dtype)
            if config.model.kind == "lbl"
            else AWDLSTM(config.model, config.dtype)
        )
        self.output = "words" if config.model.tied else "outputs"  # the table that scores words
        self.objective = Objective.from_config(config.loss, config.dtype)
        self._sharded, self._sharded_tempered = (
            parallel.Sharded(functools.partial(self._read_window, read_block))
            for read_block in (self._read_block, self._read_tempered_block)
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
                words, lengths = cut_window(padded, start, length, length)
                window = Window(self.vocabulary.known(words), lengths)
                carry, part = sharded((weights, carry, divisor), window)
                yield slice(start, start + length), part, int(lengths.sum())

        columns = len(divisor) if divisor.ndim else len(TokenScores._fields)
        values = np.empty((rows, longest + _WINDOW, columns), np.float32)
        for place, part, tokens in parallel.one_ahead(launch()):
            values[:, place] = part
            on_tokens(tokens)
        return [values[row, : len(stream.ids)] for row, stream in enumerate(streams)]

    def hidden(
        self, weights: Weights, words: Array, lengths: Array, carry: Carry
    ) -> tuple[Array, Carry]:
        """The hidden vector after each of `words`, `[streams, time]`, and the new carry."""
        vectors = weights.params["tables"]["words"][words]
        reading: Any = self.model.apply(
            {"params": weights.params["model"]}, vectors, words, lengths, carry
        )
        return reading.hidden, reading.carry

    def logits(self, weights: Weights, hidden: Array, previous: Array) -> tuple[Array, Array]:
        """The raw and the calibrated scores of every word."""
        tables = weights.params["tables"]
        raw = scores(hidden.astype(self.config.dtype), tables[self.output]) + tables["bias"]
        return raw, self.objective.calibrate(raw, weights.noise, previous, weights.power)

    def _read_block(self, weights: Weights, temperature: Array, block: Sequence[Array]) -> Array:
        hidden, previous, targets = block
        raw, calibrated = (x / temperature for x in self.logits(weights, hidden, previous))
        log_probs = [-losses.kl_loss(x, targets) for x in (raw, calibrated)]
        return jnp.stack([*log_probs, self.objective.exact_loss(raw, targets, weights.power)], -1)

    def _read_tempered_block(
        self, weights: Weights, temperatures: Array, block: Sequence[Array]
    ) -> Array:
        hidden, previous, targets = block
        raw, _ = self.logits(weights, hidden, previous)
        return jax.lax.map(lambda t: -losses.kl_loss(raw / t, targets), temperatures).T

    def _read_window(
        self, read_block: Callable[..., Array], shared: tuple[Weights, Carry, Array], window: Any
    ) -> tuple[Carry, Array]:
        weights, carry, temperature = shared
        previous, targets = window.words[:, :-1], window.words[:, 1:]
        hidden, carry = self.hidden(weights, previous, window.lengths, parallel.own_part(carry))

        # The largest block within the bound that divides the window's tokens.
        most = max(_BLOCK_SCORES // len(self.vocabulary), 8)
        size = max(n for n in range(1, min(most, targets.size) + 1) if targets.size % n == 0)
        blocks = [x.reshape(-1, size, *x.shape[2:]) for x in (hidden, previous, targets)]
        values = jax.lax.map(functools.partial(read_block, weights, temperature), tuple(blocks))
        return parallel.gather((carry, values.reshape(*targets.shape, -1)))


def _windows(total: int, streams: int) -> list[tuple[int, int]]:
    """The start and length of each window: long ones while they fit, then short ones."""
    long = max(_LONG_WINDOW_TOKENS // streams // _WINDOW, 1) * _WINDOW
    # A second length is a second compilation, which a short text would not repay.
    tail = total - total % long if total >= 4 * long else 0
    return [(start, long) for start in range(0, tail, long)] + [
        (start, _WINDOW) for start in range(tail, total, _WINDOW)
    ]
