"""A BiLSTM over any mix of word representations."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from pdlm.config import CharactersConfig, ModelConfig
from pdlm.models.characters import SpellingEncoder
from pdlm.models.dropout import Dropouts
from pdlm.models.keys import Keys
from pdlm.models.lstm import lstm_from_zeros


class LayerMix(nn.Module):
    """Mixes `[..., layers, features]` as ELMo does: by learned shares and a learned scale."""

    @nn.compact
    def __call__(self, layers: Array) -> Array:
        shares = nn.softmax(self.param("logits", nn.initializers.zeros, layers.shape[-2:-1]))
        # Layers differ in scale, which would otherwise decide the mix.
        layers = nn.standardize(layers.astype(shares.dtype), epsilon=1e-5)
        return self.param("scale", nn.initializers.ones, ()) * (layers * shares[:, None]).sum(-2)


class BiLSTMTagger(nn.Module):
    """Gives a vector of `2 * hidden` features for each word."""

    config: ModelConfig
    characters: CharactersConfig
    sizes: tuple[int, int] | None  # the numbers of characters and of affixes, if it reads them
    dtype: str = "float32"

    @nn.compact
    def __call__(self, inputs: dict[str, Array], lengths: Array, keys: Keys | None = None) -> Array:
        """Returns `[batch, time, 2 * hidden]`. `keys` turn dropout on.

        `inputs` has any of "words", "vectors", "spellings" and "layers", each `[batch, time, ...]`.
        """
        config = self.config
        dropouts = Dropouts(keys, config.layers + 1)
        parts = [inputs[name] for name in ("words", "vectors") if name in inputs]
        if self.sizes:
            encoder = SpellingEncoder(self.characters, self.sizes, self.dtype, name="characters")
            parts.append(encoder(inputs["spellings"]))
        if "layers" in inputs:
            parts.append(LayerMix(name="mix")(inputs["layers"]))
        x = jnp.concatenate(parts, -1).swapaxes(0, 1)
        for layer in range(config.layers):
            x = dropouts.locked(x, config.hidden_dropout if layer else config.input_dropout)
            both = []
            for name, reverse in ((f"forward_{layer}", False), (f"backward_{layer}", True)):
                outputs, _ = lstm_from_zeros(name, config.hidden, self.dtype, x, lengths, reverse)
                both.append(outputs)
            x = jnp.concatenate(both, -1)
        return dropouts.locked(x, config.output_dropout).swapaxes(0, 1)
