"""Hidden vectors to log-probabilities by the full softmax, a block of tokens at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm import losses
from pdlm.config import Config
from pdlm.objective import Objective, scores
from pdlm.training import Weights

_BLOCK_SCORES = 2**23


class TokenScores(NamedTuple):
    """One value for each token of a stream."""

    log_prob: np.ndarray
    calibrated_log_prob: np.ndarray
    exact_loss: np.ndarray


class Scorer:
    """Scores words with the table named `output`. A block is `(hidden, previous, targets)`."""

    def __init__(self, config: Config, output: str) -> None:
        self.output, self._dtype = output, config.dtype
        self._objective = Objective.from_config(config.loss, config.dtype)

    def logits(self, weights: Weights, hidden: Array, previous: Array) -> tuple[Array, Array]:
        """Returns the raw and the calibrated scores of every word."""
        tables = weights.params["tables"]
        raw = scores(hidden.astype(self._dtype), tables[self.output]) + tables["bias"]
        return raw, self._objective.calibrate(raw, weights.noise, previous, weights.power)

    def read(self, weights: Weights, temperature: Array, block: Sequence[Array]) -> Array:
        """Returns a column for each field of `TokenScores`."""
        raw, log_probs = self._log_probs(weights, temperature, block)
        exact = self._objective.exact_loss(raw, block[-1], weights.power)
        return jnp.stack([*log_probs, exact], -1)

    def read_log_probs(self, weights: Weights, temperature: Array, block: Sequence[Array]) -> Array:
        """Returns the first two columns of `read`."""
        return jnp.stack(self._log_probs(weights, temperature, block)[1], -1)

    def read_tempered(self, weights: Weights, temperatures: Array, block: Sequence[Array]) -> Array:
        """Returns a column of raw log-probabilities for each temperature."""
        hidden, previous, targets = block
        raw, _ = self.logits(weights, hidden, previous)
        return jax.lax.map(lambda t: -losses.kl_loss(raw / t, targets), temperatures).T

    def in_blocks(
        self,
        read: Callable[..., Array],
        weights: Weights,
        temperature: Array | float,
        *window: Array,
    ) -> Array:
        """Runs one of the `read` methods over arrays of `[batch, time]`, in bounded memory."""
        targets = window[-1]
        # The largest block within the bound that divides the window's tokens.
        most = max(_BLOCK_SCORES // len(weights.params["tables"]["bias"]), 8)
        size = max(n for n in range(1, min(most, targets.size) + 1) if targets.size % n == 0)
        blocks = tuple(x.reshape(-1, size, *x.shape[2:]) for x in window)
        values = jax.lax.map(functools.partial(read, weights, temperature), blocks)
        return values.reshape(*targets.shape, -1)

    def _log_probs(
        self, weights: Weights, temperature: Array, block: Sequence[Array]
    ) -> tuple[Array, list[Array]]:
        """Returns the raw scores, and the targets' raw and calibrated log-probabilities."""
        hidden, previous, targets = block
        raw, calibrated = (x / temperature for x in self.logits(weights, hidden, previous))
        return raw, [-losses.kl_loss(x, targets) for x in (raw, calibrated)]
