"""The transformer of Devlin et al. 2019, which RoBERTa and CamemBERT share."""

import functools
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from pdlm.config import BertConfig, ModelConfig
from pdlm.models.dense import Dense
from pdlm.models.dropout import Dropouts
from pdlm.models.keys import Keys

SCALE = 0.02  # the standard deviation of initial weights
_ACTIVATIONS: dict[str, Any] = {
    "gelu": functools.partial(nn.gelu, approximate=False),
    "gelu_new": nn.gelu,
    "relu": nn.relu,
}


class _Part(nn.Module):
    config: ModelConfig
    bert: BertConfig
    dtype: str = "float32"

    def dense(self, name: str, x: Array, features: int | None = None) -> Array:
        draw = nn.initializers.normal(SCALE)
        return Dense(features or self.config.features, self.dtype, draw, name=name)(x)

    def norm(self, name: str, x: Array) -> Array:
        return nn.LayerNorm(self.bert.epsilon, use_fast_variance=False, name=name)(x)


class _Layer(_Part):
    @nn.compact
    def __call__(self, x: Array, real: Array, drop: Dropouts) -> Array:
        rate, size = self.config.hidden_dropout, self.config.features // self.bert.heads
        query, key, value = (
            self.dense(name, x).reshape(*x.shape[:2], -1, size).swapaxes(1, 2).astype(self.dtype)
            for name in ("query", "key", "value")
        )
        times = functools.partial(jnp.einsum, preferred_element_type=x.dtype)
        logits = times("bhqd,bhkd->bhqk", query, key) * size**-0.5
        attention = nn.softmax(jnp.where(real[:, None, None], logits, -1e30))
        seen = times("bhqk,bhkd->bhqd", attention.astype(self.dtype), value)
        attended = self.dense("attended", seen.swapaxes(1, 2).reshape(x.shape))
        x = self.norm("attended_norm", x + drop.entries(attended, rate))
        wide = _ACTIVATIONS[self.bert.activation](self.dense("widen", x, self.config.hidden))
        return self.norm("output_norm", x + drop.entries(self.dense("output", wide), rate))


class Transformer(_Part):
    """Gives the embeddings and each layer's output, all `[batch, time, features]`."""

    positions: int = 512

    @nn.compact
    def __call__(
        self, vectors: Array, segments: Array, lengths: Array, keys: Keys | None = None
    ) -> list[Array]:
        """Reads pieces that are embedded as `vectors`. `keys` turn dropout on."""
        config, time = self.config, vectors.shape[1]
        drop = Dropouts(keys, 1 + 2 * config.layers)
        places = self.param("positions", _waves, (self.positions, config.features))
        sides = self.param("segments", nn.initializers.normal(SCALE), (2, config.features))
        x = vectors + places[:time] + jnp.where(segments[..., None] > 0, sides[1], sides[0])
        layers = [drop.entries(self.norm("input_norm", x), config.input_dropout)]
        real = jnp.arange(time) < lengths[:, None]
        for index in range(config.layers):
            layer = _Layer(config, self.bert, self.dtype, name=f"layer_{index}")
            layers.append(layer(layers[-1], real, drop))
        return layers


class Heads(_Part):
    """What pre-training adds: vectors that predict masked pieces, and a next-sentence logit."""

    @nn.compact
    def __call__(self, last: Array, places: Array) -> tuple[Array, Array]:
        masked = self.dense("masked", jnp.take_along_axis(last, places[..., None], 1))
        hidden = self.norm("masked_norm", _ACTIVATIONS[self.bert.activation](masked))
        return hidden, self.dense("follows", jnp.tanh(self.dense("pool", last[:, 0])), 1)[:, 0]


def _waves(key: Array, shape: tuple[int, int]) -> Array:
    """Sinusoids. From random positions, a small model takes epochs to find its neighbours."""
    positions, features = shape
    index = jnp.arange(features)
    frequencies = (2.0 * positions) ** (-(index // 2 * 2) / features) * jnp.pi / 2
    phases = jnp.arange(positions)[:, None] * frequencies + index % 2 * jnp.pi / 2
    return 2 * SCALE * jnp.sin(phases)
