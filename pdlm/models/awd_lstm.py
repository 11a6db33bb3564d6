"""The weight-dropped LSTM of Merity et al. 2018."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import ModelConfig
from pdlm.models.causal import ModelOutput, Tokens
from pdlm.models.dropout import drop_locked, drop_rows
from pdlm.models.keys import Keys
from pdlm.models.lstm import LSTM, LSTMState

LayerStates = tuple[LSTMState, ...]


class AWDLSTM(nn.Module):
    """A stack of LSTMs whose last is as wide as the word table, so that it can be tied.

    It is a `CausalModel`.
    """

    config: ModelConfig
    dtype: str = "float32"

    @property
    def widths(self) -> list[int]:
        """The number of units in each layer."""
        return [self.config.hidden] * (self.config.layers - 1) + [self.config.features]

    @nn.nowrap
    def initial_state(self, batch: int) -> LayerStates:
        """Returns the state before any word, as NumPy arrays."""
        zeros = [np.zeros((batch, width), np.float32) for width in self.widths]
        return tuple(LSTMState(z, z.copy()) for z in zeros)  # type: ignore[arg-type]

    @nn.compact
    def __call__(self, tokens: Tokens, before: LayerStates) -> ModelOutput:
        """Reads a window from the state `before`. The regularisers are on if it has keys."""
        config = self.config
        words, vectors, lengths, keys = tokens
        if keys is not None:
            input_keys, output_keys, *layer_keys = keys.split(2 + config.layers)
            vectors = self._noisy_embeddings(vectors, words, input_keys)
        x, states = vectors.swapaxes(0, 1), []
        for layer, (width, state) in enumerate(zip(self.widths, before, strict=True)):
            weight_key = None
            if keys is not None:
                rate = config.hidden_dropout if layer else config.input_dropout
                x = drop_locked(layer_keys[layer].sequences, x, rate)
                weight_key = layer_keys[layer].shared
            lstm = LSTM(
                width, config.weight_dropout, self.dtype, config.second_bias, name=f"layer_{layer}"
            )
            x, state = lstm(x, state, lengths, key=weight_key)
            states.append(state)
        if keys is None:
            return ModelOutput(x.swapaxes(0, 1), tuple(states))
        dropped = drop_locked(output_keys.sequences, x, config.output_dropout)
        return ModelOutput(
            dropped.swapaxes(0, 1), tuple(states), self._penalty(x, dropped, lengths)
        )

    def _noisy_embeddings(self, vectors: Array, words: Array, keys: Keys) -> Array:
        """Returns the embeddings with whole words dropped, and with Gaussian noise added."""
        vectors = drop_rows(keys.shared, vectors, words, self.config.row_dropout)
        if self.config.embedding_noise == 0:
            return vectors
        noise = jax.vmap(lambda key: jax.random.normal(key, vectors.shape[1:]))(keys.sequences)
        return vectors + self.config.embedding_noise * noise

    def _penalty(self, outputs: Array, dropped: Array, lengths: Array) -> Array:
        """Returns the penalties on large outputs and on their changes, summed over tokens."""
        penalty = jnp.zeros(())
        if self.config.activation_penalty:
            penalty += self.config.activation_penalty * jnp.mean(dropped**2, -1).sum()
        if self.config.temporal_penalty:
            changes = jnp.mean(jnp.diff(outputs, axis=0) ** 2, -1)
            real = jnp.arange(1, len(outputs))[:, None] < lengths
            # A sequence has one change fewer than it has tokens.
            per_token = lengths / jnp.maximum(lengths - 1, 1)
            penalty += self.config.temporal_penalty * jnp.sum(
                jnp.where(real, changes, 0) * per_token
            )
        return penalty
