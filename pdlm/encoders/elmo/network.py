"""A trained ELMo, as a `Network`."""

from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Speller, Vocabulary, text
from pdlm.encoders._network import Network, NetworkInputs, Units
from pdlm.models import Directions, ELMo, Keys, Params
from pdlm.runs import RunFolder

_ELMO_LIMIT = 1024  # words in a passage. It bounds the memory; an LSTM itself has no limit.


class ELMoNetwork(Network):
    """An ELMo, which reads a passage between two `<eos>`, as a line is in training."""

    def __init__(self, config: Config, vocabulary: Vocabulary, params: Params) -> None:
        super().__init__(config, vocabulary, {"model": params["model"]})
        self.limit, self.features = _ELMO_LIMIT, 2 * config.model.features
        self._speller = Speller(vocabulary.words, config.characters)
        self._model = ELMo(config.model, config.characters, self._speller.sizes, config.dtype)
        self._eos = self._speller([text.EOS])

    def to_units(self, words: Sequence[str]) -> list[Units]:
        tokens = [text.as_token(word, self.config.data) for word in words]
        return list(self._speller(tokens)[:, None])

    def inputs(self, passages: Sequence[Sequence[Units]], width: int, piece: str) -> NetworkInputs:
        spellings = np.zeros((len(passages), width + 2, self._eos.shape[1]), np.int32)
        for row, words in zip(spellings, passages, strict=True):
            row[: len(words) + 2] = np.concatenate([self._eos, *words, self._eos])
        return spellings, np.array([len(words) for words in passages], np.int32)

    def apply(self, params: Params, inputs: NetworkInputs, keys: Keys | None = None) -> Array:
        spellings, lengths = inputs
        directions = self._model.apply({"params": params["model"]}, spellings, lengths + 2, keys)
        words = jnp.concatenate(cast(Directions, directions), -1)[:, 1:-1]  # less the `<eos>`
        is_word = jnp.arange(words.shape[1]) < lengths[:, None]
        shares = is_word / jnp.maximum(lengths, 1)[:, None]
        mean = (words * shares[..., None, None]).sum(1, keepdims=True)
        return jnp.concatenate([mean, words], 1)


def open_elmo(folder: RunFolder, config: Config, vocabulary: Vocabulary, params: Params) -> Network:
    """Returns the network of a run with these parameters."""
    del folder  # All that an ELMo needs is in the other three.
    return ELMoNetwork(config, vocabulary, params)
