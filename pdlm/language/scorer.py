"""Hidden vectors to log-probabilities by the full softmax, a block of tokens at a time."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm import losses
from pdlm.config import Config
from pdlm.objective import Context, Objective, as_read, calibrates, scores
from pdlm.training import Weights

_BLOCK_SCORES = 2**23
_EFFICIENT_TOKENS = 256  # A block may be twice as large for the sake of so many.

Block = tuple[Array, Context, Array]  # hidden vectors, their context and their targets


class TokenScores(NamedTuple):
    """One value for each token of a stream."""

    log_prob: np.ndarray
    calibrated_log_prob: np.ndarray
    exact_loss: np.ndarray
    # These are of the calibrated distribution. `tempering.Reading` describes the last two.
    is_top: np.ndarray  # 1 if no other word is as likely as the target
    slope: np.ndarray
    curvature: np.ndarray


class Scorer:
    """Scores words with the table named `output`."""

    def __init__(self, config: Config, output: str) -> None:
        self.output, self._dtype, self._scale = output, config.dtype, config.model.output_scale
        self._objective = Objective.from_config(as_read(config), config.dtype)
        self._calibrates = calibrates(config)

    def logits(self, weights: Weights, hidden: Array, context: Context) -> tuple[Array, Array]:
        """Returns the raw and the calibrated scores of every word."""
        tables = weights.params["tables"]
        hidden = (self._scale * hidden).astype(self._dtype)  # rounded as in training
        raw = scores(hidden, tables[self.output])
        if "bias" in tables:
            raw += self._scale * tables["bias"]
        if not self._calibrates:
            return raw, raw
        about_training = (weights.noise, context, weights.power)
        calibrated = self._objective.calibrate(raw, *about_training)
        if weights.is_exact is not None:
            as_exact = self._objective.exact().calibrate(raw, *about_training)
            calibrated = jnp.where(weights.is_exact, as_exact, calibrated)
        return raw, calibrated

    def read(self, weights: Weights, temperature: Array, block: Block) -> Array:
        """Returns a column for each field of `TokenScores`."""
        hidden, context, targets = block
        raw, calibrated = self.logits(weights, hidden, context)
        exact = self._objective.exact_loss(raw / temperature, targets, weights.power)
        log_prob, *about_target = _describe_target(calibrated / temperature, targets)
        columns = [-losses.kl_loss(raw / temperature, targets), log_prob, exact, *about_target]
        return jnp.stack(columns, -1)

    def read_log_probs(self, weights: Weights, temperature: Array, block: Block) -> Array:
        """Returns the first two columns of `read`."""
        hidden, context, targets = block
        both = self.logits(weights, hidden, context)
        return jnp.stack([-losses.kl_loss(x / temperature, targets) for x in both], -1)

    def read_raw(self, weights: Weights, temperature: Array, block: Block) -> Array:
        """Returns the first column of `read`."""
        hidden, context, targets = block
        raw, _ = self.logits(weights, hidden, context)
        return -losses.kl_loss(raw / temperature, targets)[:, None]

    def read_calibrated(self, weights: Weights, temperature: Array, block: Block) -> Array:
        """Returns the second column of `read`."""
        hidden, context, targets = block
        _, calibrated = self.logits(weights, hidden, context)
        return -losses.kl_loss(calibrated / temperature, targets)[:, None]

    def read_tempered(self, weights: Weights, temperatures: Array, block: Block) -> Array:
        """Returns a column of raw log-probabilities for each temperature."""
        hidden, context, targets = block
        raw, _ = self.logits(weights, hidden, context)
        return jax.lax.map(lambda t: -losses.kl_loss(raw / t, targets), temperatures).T

    def in_blocks(
        self,
        read: Callable[..., Array],
        weights: Weights,
        temperature: Array | float,
        hidden: Array,
        context: Context,
        targets: Array,
    ) -> Array:
        """Runs one of the `read` methods over arrays of `[batch, time]`, in bounded memory."""
        # The largest block within the bound that divides the window's tokens.
        most = max(_BLOCK_SCORES // len(weights.params["tables"][self.output]), 8)
        most = max(most, min(2 * most, _EFFICIENT_TOKENS))
        size = max(n for n in range(1, min(most, targets.size) + 1) if targets.size % n == 0)
        window = (hidden, context, targets)
        blocks = jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[2:]), window)
        values = jax.lax.map(functools.partial(read, weights, temperature), blocks)
        return values.reshape(*targets.shape, -1)


def _describe_target(logits: Array, targets: Array) -> tuple[Array, Array, Array, Array]:
    """Returns each target's log-probability, and the last three fields of `TokenScores`."""
    shifted = logits - logits.max(-1, keepdims=True)
    own = jnp.take_along_axis(shifted, targets[:, None], -1)
    mass = jnp.exp(shifted)
    total = mass.sum(-1)
    mean, mean_square = ((mass * shifted**n).sum(-1) / total for n in (1, 2))
    is_rival = (shifted >= own) & (jnp.arange(logits.shape[-1]) != targets[:, None])
    return own[:, 0] - jnp.log(total), ~is_rival.any(-1), mean - own[:, 0], mean_square - mean**2
