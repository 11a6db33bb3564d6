"""The one per-token readout, which perplexity, buckets and scoring all use."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import (
    Examples,
    Lexicon,
    SpelledWindow,
    Stream,
    Vocabulary,
    cut_window,
    split_streams,
)
from pdlm.language.kind import LanguageKind
from pdlm.language.network import CausalNetwork
from pdlm.language.scorer import Scorer, TokenScores
from pdlm.models import ModelState
from pdlm.objective import NO_WORD, Context
from pdlm.system import parallel
from pdlm.training import Weights, spelling_of

_WINDOW = 32
# A long text is read about this many tokens at a time, since each window lays out the weights anew.
_LONG_WINDOW_TOKENS = 8192


class ReadState(NamedTuple):
    """What is carried from one window of some streams to the next."""

    model: ModelState
    word_before: Array | np.ndarray  # [streams] the one before the next window's first


class Readout:
    """Scores streams of words by the full softmax, sharded over the devices."""

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        self.config, self.vocabulary = config, vocabulary
        lexicon = Lexicon(vocabulary, spelling_of(config))
        self.network = CausalNetwork(LanguageKind.of(config), config, lexicon)
        self.scorer = Scorer(config, "words" if config.model.tied else "outputs")
        self._how_to_shrink = f"Lower eval.streams={config.eval.streams} or the model's size."
        self._programs: dict[Callable[..., Array], parallel.Sharded] = {}

    def streams_of(self, text: Examples, count: int | None = None) -> list[Stream]:
        """Returns a text as `count` streams, or else `eval.streams`. They hold every token once."""
        return split_streams(text.ids, count or self.config.eval.streams, int(text.befores[0]))

    def __call__(
        self,
        weights: Weights,
        streams: Sequence[Stream],
        temperature: float = 1.0,
        on_tokens: Callable[[int], object] = lambda tokens: None,
    ) -> list[TokenScores]:
        """Reads streams side by side, each from a fresh state."""
        sharded, columns = self.sharded(self.scorer.read), len(TokenScores._fields)
        values = self._read(sharded, weights, streams, temperature, on_tokens, columns)
        return [TokenScores(*stream.T) for stream in values]

    def log_probs(
        self, weights: Weights, streams: Sequence[Stream], temperature: float, calibrated: bool
    ) -> list[np.ndarray]:
        """Returns just each stream's log-probabilities, which takes less time."""
        sharded = self.sharded(self.scorer.read_calibrated if calibrated else self.scorer.read_raw)
        values = self._read(sharded, weights, streams, temperature, lambda _: None, 1)
        return [stream[:, 0] for stream in values]

    def tempered(
        self, weights: Weights, streams: Sequence[Stream], temperatures: Sequence[float]
    ) -> list[np.ndarray]:
        """Returns each stream's raw log-probabilities, `[tokens, temperatures]`, in one pass."""
        sharded = self.sharded(self.scorer.read_tempered)
        return self._read(
            sharded, weights, streams, temperatures, lambda _: None, len(temperatures)
        )

    def sharded(self, read_block: Callable[..., Array]) -> parallel.Sharded:
        """Returns the program that reads a window with one of the scorer's `read` methods."""
        if read_block not in self._programs:
            read = functools.partial(self._read_window, read_block)
            self._programs[read_block] = parallel.Sharded(read, how_to_shrink=self._how_to_shrink)
        return self._programs[read_block]

    def _read(
        self,
        sharded: parallel.Sharded,
        weights: Weights,
        streams: Sequence[Stream],
        temperature: float | Sequence[float],
        on_tokens: Callable[[int], object],
        columns: int,
    ) -> list[np.ndarray]:
        """Returns each stream's `[tokens, columns]`. Streams of like length go together."""
        order = sorted(range(len(streams)), key=lambda index: len(streams[index].ids))
        width, found = self.config.eval.streams, dict[int, np.ndarray]()
        for start in range(0, len(order), width):
            indices = sorted(order[start : start + width])
            own = [streams[index] for index in indices]
            values = self._read_together(sharded, weights, own, temperature, on_tokens, columns)
            found |= dict(zip(indices, values, strict=True))
        return [found[index] for index in range(len(streams))]

    def _read_together(
        self,
        sharded: parallel.Sharded,
        weights: Weights,
        streams: Sequence[Stream],
        temperature: float | Sequence[float],
        on_tokens: Callable[[int], object],
        columns: int,
    ) -> list[np.ndarray]:
        rows = parallel.padded_size(self.config.eval.streams)
        padded = [*streams, *[Stream(0, np.zeros(0, np.int32))] * (rows - len(streams))]
        longest = max(len(stream.ids) for stream in streams)
        weights, state, divisor = parallel.replicate(
            (weights, self.initial_state(rows), np.asarray(temperature, np.float32))
        )

        def launch() -> Iterator[tuple[slice, Array, int]]:
            nonlocal state
            for start, length in _windows(longest, self.config.eval.streams):
                window = self.network.lexicon.spelled(cut_window(padded, start, length, length))
                state, part = sharded((weights, state, divisor), window)
                yield slice(start, start + length), part, int(window.lengths.sum())

        values = np.empty((rows, longest + _WINDOW, columns), np.float32)
        for place, part, tokens in parallel.one_ahead(launch()):
            values[:, place] = part
            on_tokens(tokens)
        return [values[row, : len(stream.ids)] for row, stream in enumerate(streams)]

    def initial_state(self, streams: int, tokens: int | None = None) -> ReadState:
        """Returns the state of some streams before any word. At most `tokens` may follow."""
        state = self.network.initial_state(streams, tokens)
        return ReadState(state, np.full(streams, NO_WORD, np.int32))

    def hidden(
        self, weights: Weights, window: SpelledWindow, state: ReadState
    ) -> tuple[Array, Context, ReadState]:
        """Returns the hidden vector and the context before each target, and the state after all."""
        model, table = weights.params["model"], weights.params["tables"]["words"]
        tokens = self.network.tokens(model, table[window.words[:, :-1]], window)
        hidden, after, _ = self.network.apply(model, tokens, state.model)
        context = Context.along(tokens.ids, state.word_before)
        return hidden, context, ReadState(after, context.before_next(tokens.lengths))

    def _read_window(
        self,
        read_block: Callable[..., Array],
        shared: tuple[Weights, ReadState, Array],
        window: SpelledWindow,
    ) -> tuple[ReadState, Array]:
        weights, state, temperature = shared
        targets = jnp.asarray(window.words[:, 1:])
        hidden, context, state = self.hidden(weights, window, parallel.own_part(state))
        values = self.scorer.in_blocks(read_block, weights, temperature, hidden, context, targets)
        return parallel.gather((state, values))


def _windows(total: int, streams: int) -> list[tuple[int, int]]:
    """Returns the start and length of each window: long ones while they fit, then short ones."""
    long = max(_LONG_WINDOW_TOKENS // streams // _WINDOW, 1) * _WINDOW
    # A second length is a second compilation, which a short text would not repay.
    tail = total - total % long if total >= 4 * long else 0
    long_windows = [(start, long) for start in range(0, tail, long)]
    short_windows = [(start, _WINDOW) for start in range(tail, total, _WINDOW)]
    return long_windows + short_windows
