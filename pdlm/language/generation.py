"""Drawing text from a model."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from pdlm.data import SpelledWindow, Stream, Window
from pdlm.language.readout import Readout, ReadState
from pdlm.system import parallel
from pdlm.training import Weights

_LEAST_ROOM, _PROMPT_CHUNK = 128, 32  # tokens


def truncated(
    logits: np.ndarray, temperature: float, top_k: int | None, top_p: float
) -> np.ndarray:
    """Returns the probabilities to draw from: temperature first, then top-k, then top-p."""
    logits = logits.astype(float)
    if temperature == 0:
        top_k, temperature = 1, 1.0
    with np.errstate(over="ignore"):
        weights = np.exp((logits - logits.max()) / temperature)
    if top_k is not None or top_p < 1:
        order = np.argsort(-logits, kind="stable")
        running = np.cumsum(weights[order[:top_k]])
        weights[order[np.searchsorted(running, top_p * running[-1]) + 1 :]] = 0
    return weights / weights.sum()


class Generator:
    """Reads one word at a time, and draws the next on the host."""

    def __init__(self, readout: Readout) -> None:
        self._readout = readout
        self._advance = jax.jit(functools.partial(_advance, readout))

    def __call__(
        self,
        weights: Weights,
        prompt: Stream,
        tokens: int,
        *,
        calibrated: bool,
        seed: int,
        temperature: float,
        top_k: int | None,
        top_p: float,
    ) -> Iterator[int]:
        """Yields so many ids that follow `prompt`."""
        readout, rng = self._readout, np.random.default_rng(seed)
        # A cache of keys is as short as it can be, but in few sizes, since each is a compilation.
        room = max(1 << (len(prompt.ids) + tokens).bit_length(), _LEAST_ROOM)
        state = readout.initial_state(1, room)
        earlier = [prompt.before, *map(int, prompt.ids)]
        word = earlier.pop()
        while earlier:
            size = (
                _PROMPT_CHUNK if readout.network.windowed and len(earlier) >= _PROMPT_CHUNK else 1
            )
            _, state = self._advance(weights, self._window(earlier[:size]), state)
            del earlier[:size]
        for _ in range(tokens):
            logits, state = self._advance(weights, self._window([word]), state)
            probabilities = truncated(np.asarray(logits[calibrated]), temperature, top_k, top_p)
            word = int(rng.choice(len(probabilities), p=probabilities))
            yield word

    def _window(self, words: list[int]) -> SpelledWindow:
        window = Window(np.array([[*words, 0]], np.int32), np.full(1, len(words), np.int32))
        return self._readout.network.lexicon.spelled(window)


def _advance(
    readout: Readout, weights: Weights, window: SpelledWindow, state: ReadState
) -> tuple[tuple[Array, Array], ReadState]:
    with parallel.true_float32():
        hidden, context, state = readout.hidden(weights, window, state)
        only = jax.tree.map(lambda x: x[0, 0], (hidden, context))
        return readout.scorer.logits(weights, *only), state
