"""A trained or a published BERT, as a `Network`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import TOKENIZER_FILE, SubwordTokenizer, Vocabulary, text
from pdlm.encoders._network import Network
from pdlm.errors import UserError
from pdlm.models import Keys, Params, Transformer
from pdlm.models.published import read_bert
from pdlm.runs import RunFolder, reading
from pdlm.system import say


class BertNetwork(Network):
    """A passage is read between `[CLS]` and `[SEP]`."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        params: dict[str, Any],
        pieces: SubwordTokenizer,
    ) -> None:
        used = {
            "tables": {"words": params["tables"]["words"]},
            "model": {"transformer": params["model"]["transformer"]},
        }
        super().__init__(config, vocabulary, used)
        self.limit, self.features, self._pieces = config.window - 2, config.model.features, pieces
        self._model = Transformer(config.model, config.bert, config.dtype, config.window)

    def cut(self, words: Sequence[str]) -> list[Any]:
        most = self.limit // 2
        cut = self._pieces([text.normalize(word, self.config.data) for word in words])
        if long := [index for index, ids in enumerate(cut) if len(ids) > most]:
            say(
                f"Note: words of over {most} pieces are read without their middle. There are "
                f"{len(long):,}, such as {words[long[0]][:40]!r}."
            )
        for index in long:
            del cut[index][most // 2 : -most // 2]
        return cut

    def inputs(self, passages: Sequence[Sequence[Any]], width: int, piece: str) -> Any:
        ids = np.zeros((len(passages), width + 2), np.int32)
        places = np.zeros((len(passages), 1 + width), np.int32)
        lengths = np.zeros(len(passages), np.int32)
        for row, words in enumerate(passages):
            flat = [self._pieces.first, *(i for word in words for i in word), self._pieces.last]
            ids[row, : len(flat)], lengths[row] = flat, len(flat)
            edges = np.cumsum([1, *map(len, words)])
            places[row, 1 : len(edges)] = edges[:-1] if piece == "first" else edges[1:] - 1
        return ids, lengths, places

    def apply(self, params: Any, inputs: Any, keys: Keys | None = None) -> Array:
        ids, lengths, places = inputs
        read = (params["tables"]["words"][ids], jnp.zeros_like(ids), lengths, keys)
        layers: Any = self._model.apply({"params": params["model"]["transformer"]}, *read)
        return jnp.stack([jnp.take_along_axis(x, places[..., None], 1) for x in layers], 2)

    def _attachments(self) -> dict[str, bytes]:
        return {TOKENIZER_FILE: self._pieces.content.encode()}


def open_bert(folder: RunFolder, config: Config, vocabulary: Vocabulary, params: Params) -> Network:
    """Returns the network of a run with these parameters, and with the run's tokenizer."""
    with reading(folder.path / TOKENIZER_FILE) as content:
        pieces = SubwordTokenizer(content.decode())
    if pieces.size > len(params["tables"]["words"]):
        raise UserError(
            f"{folder.path / TOKENIZER_FILE} is not this run's. Restore it from a copy."
        )
    return BertNetwork(config, vocabulary, params, pieces)


def from_published(name: str) -> Network:
    """Returns the model in an absolute folder, or of that name on the hub."""
    config, params, pieces = read_bert(name)
    return BertNetwork(config, Vocabulary((), np.zeros(0, np.int64)), params, pieces)
