"""ELMo and BERT behind one interface: words in, every layer's vectors out."""

import abc
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm import files
from pdlm.commands import require_kind
from pdlm.config import ENCODERS, Config
from pdlm.console import say
from pdlm.data import text
from pdlm.data.spelling import Speller
from pdlm.data.vocabulary import Vocabulary
from pdlm.encoders._pieces import TOKENIZER_FILE, Pieces
from pdlm.errors import UserError
from pdlm.models.bert import Transformer
from pdlm.models.elmo import ELMo
from pdlm.parallel import Keys
from pdlm.runs.checkpoints import Progress
from pdlm.runs.folder import RunFolder, reading

_ELMO_LIMIT = 1024  # An LSTM has none, but memory has.


class Network(abc.ABC):
    """A trained encoder. `params` are laid out as in its run, less what only pre-training uses."""

    limit: int  # of a passage's size
    features: int

    def __init__(self, config: Config, vocabulary: Vocabulary, params: dict[str, Any]) -> None:
        self.config, self.vocabulary, self.params = config, vocabulary, params
        self.layers = 1 + config.model.layers

    @abc.abstractmethod
    def cut(self, words: Sequence[str]) -> list[Any]:
        """Each word as the units that the network reads. Their number is the word's size."""

    @abc.abstractmethod
    def inputs(self, passages: Sequence[Sequence[Any]], width: int, piece: str) -> Any:
        """The arrays for a batch of cut words."""

    @abc.abstractmethod
    def apply(self, params: Any, inputs: Any, keys: Keys | None = None) -> Array:
        """`[batch, 1 + width, layers, features]`: each passage's vector, then its words'."""

    def _attachments(self) -> dict[str, bytes]:
        return {}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Differs between networks that give different vectors."""
        digest = hashlib.sha256(self.vocabulary.to_json())
        for content in [*self._attachments().values(), *jax.tree.leaves(self.params)]:
            digest.update(np.ascontiguousarray(content).data)
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        """Writes a run folder that has no more than `from_run` needs."""
        with files.atomically(path) as scratch:
            folder = RunFolder(scratch)
            folder.start(self.config, {"checksum": self.fingerprint}, self.vocabulary)
            for name, content in self._attachments().items():
                files.write_bytes(scratch / name, content)
            folder.checkpoints.save({"params": self.params}, Progress(), None)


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


class BertNetwork(Network):
    """A passage is read between `[CLS]` and `[SEP]`."""

    def __init__(
        self, config: Config, vocabulary: Vocabulary, params: dict[str, Any], pieces: Pieces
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


def from_run(path: Path) -> Network:
    """The best checkpoint of an encoder's run."""
    folder = RunFolder(path)
    config = folder.record().config
    require_kind(config, ENCODERS, folder.path)
    vocabulary, params = folder.vocabulary(), folder.checkpoints.best().kept_params
    if "bias" in params.get("tables", {}):
        folder.check_vocabulary(vocabulary, len(params["tables"]["bias"]))
    if config.model.kind == "elmo":
        return ELMoNetwork(config, vocabulary, params)
    with reading(folder.path / TOKENIZER_FILE) as content:
        pieces = Pieces(content.decode())
    if pieces.size > len(params["tables"]["words"]):
        raise UserError(f"{path / TOKENIZER_FILE} is not this run's. Restore it from a copy.")
    return BertNetwork(config, vocabulary, params, pieces)
