"""A trained ELMo, as a `Network`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Speller, Vocabulary, text
from pdlm.encoders._network import Network
from pdlm.models import ELMo, Keys, Params
from pdlm.runs import RunFolder

_ELMO_LIMIT = 1024  # An LSTM has none, but memory has.


class ELMoNetwork(Network):
    """A passage is read between two `<eos>`, as a line is in training."""

    def __init__(self, config: Config, vocabulary: Vocabulary, params: dict[str, Any]) -> None:
        super().__init__(config, vocabulary, {"model": params["model"]})
        self.limit, self.features = _ELMO_LIMIT, 2 * config.model.features
        self._speller = Speller(vocabulary.words, config.characters)
        self._model = ELMo(config.model, config.characters, self._speller.sizes, config.dtype)
        self._edge = self._speller([text.EOS])

    def cut(self, words: Sequence[str]) -> list[Any]:
        return list(self._speller([text.as_token(w, self.config.data) for w in words])[:, None])

    def inputs(self, passages: Sequence[Sequence[Any]], width: int, piece: str) -> Any:
        spellings = np.zeros((len(passages), width + 2, self._edge.shape[1]), np.int32)
        for row, words in zip(spellings, passages, strict=True):
            row[: len(words) + 2] = np.concatenate([self._edge, *words, self._edge])
        return spellings, np.array([len(words) for words in passages], np.int32)

    def apply(self, params: Any, inputs: Any, keys: Keys | None = None) -> Array:
        spellings, lengths = inputs
        read: Any = self._model.apply({"params": params["model"]}, spellings, lengths + 2, keys)
        words = jnp.concatenate(read, -1)[:, 1:-1]
        shares = (jnp.arange(words.shape[1]) < lengths[:, None]) / jnp.maximum(lengths, 1)[:, None]
        return jnp.concatenate([(words * shares[..., None, None]).sum(1, keepdims=True), words], 1)


def open_elmo(folder: RunFolder, config: Config, vocabulary: Vocabulary, params: Params) -> Network:
    """Returns the network of a run with these parameters."""
    del folder  # All that an ELMo needs is in the other three.
    return ELMoNetwork(config, vocabulary, params)
