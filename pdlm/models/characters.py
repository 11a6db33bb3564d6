"""A word's vector from its spelling: a BiLSTM, or the CNN of Kim et al. 2016, and affixes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import CharactersConfig
from pdlm.models.dense import Dense
from pdlm.models.lstm import read_afresh
from pdlm.models.matmul import matmul


class SpellingEncoder(nn.Module):
    """Takes a `Speller`'s rows, `[..., symbols]`, to `[..., features]`, each word by itself."""

    config: CharactersConfig
    sizes: tuple[int, int]  # the numbers of characters and of affixes
    dtype: str = "float32"

    @nn.compact
    def __call__(self, spellings: Array) -> Array:
        config, rows = self.config, spellings.reshape(-1, spellings.shape[-1])
        characters, affixes = jnp.split(rows, [config.length + 2], 1)
        parts = []
        if config.encoder != "none":
            read = self._lstm if config.encoder == "lstm" else self._cnn
            parts.append(read(self._embed("characters", 0, characters), characters > 0))
        if config.affixes:
            parts.append(self._embed("affixes", 1, affixes).sum(1) / affixes.shape[1])
        return jnp.concatenate(parts, -1).reshape(*spellings.shape[:-1], -1)

    def _embed(self, name: str, kind: int, ids: Array) -> Array:
        shape = (self.sizes[kind], self.config.features)
        table = self.param(name, nn.initializers.normal(0.5), shape)
        return jnp.where(ids[..., None] > 0, table[ids], 0)

    def _lstm(self, x: Array, real: Array) -> Array:
        x, lengths, width = x.swapaxes(0, 1), real.sum(1), self.config.hidden
        last = [
            read_afresh(name, width, self.dtype, x, lengths, name == "backward")[1].hidden
            for name in ("forward", "backward")
        ]
        return jnp.concatenate(last, -1)

    def _cnn(self, x: Array, real: Array) -> Array:
        """Narrow filters are padded with zeros, so that all widths are one product."""
        filters, (words, places, features) = self.config.filters, x.shape
        x = jnp.pad(x, ((0, 0), (0, len(filters) - 1), (0, 0)))
        seen = jnp.concatenate([x[:, i : i + places] for i in range(len(filters))], -1)
        sizes = features * np.repeat(np.arange(1, len(filters) + 1), filters)
        used = np.arange(seen.shape[-1])[:, None] < sizes
        kernel = self.param("kernel", lambda key: jax.random.normal(key, used.shape) / sizes**0.5)
        found = matmul(self.dtype, seen.reshape(words * places, -1), kernel * used)
        pooled = jnp.where(real[..., None], found.reshape(words, places, -1), -1e30).max(1)
        x = nn.relu(pooled + self.param("bias", nn.initializers.zeros, sizes.shape))
        for layer in range(self.config.highways):
            both = Dense(2 * x.shape[-1], self.dtype, name=f"highway_{layer}")(x)
            new, gate = jnp.split(both, 2, -1)
            x += nn.sigmoid(gate - 2) * (nn.relu(new) - x)  # At first it mostly carries.
        return x
