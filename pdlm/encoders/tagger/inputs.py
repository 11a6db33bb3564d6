"""From sentences to a tagger's batches, by whichever representations it reads."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pdlm.config import Config
from pdlm.data import Ids, Lexicon, Vocabulary, WordTable, as_token
from pdlm.encoders._encoder import Encoder, encode_stream
from pdlm.encoders._network import Network, NetworkInputs, Units
from pdlm.encoders._passages import Passage, passages
from pdlm.errors import os_errors
from pdlm.system import files, progress_bar
from pdlm.training import Lookup, spelling_of

# Part of the cache's key: raise it when an encoder would give a sentence other vectors.
_FEATURES_VERSION = 1


class Text(NamedTuple):
    """Sentences, with their words numbered from first to last."""

    ids: Ids  # past the vocabulary's for unseen words
    columns: dict[str, np.ndarray]  # what the model reads, each `[words, ...]`
    units: list[Units]  # the words as a fine-tuned encoder reads them
    passages: list[Passage]


class Examples(NamedTuple):
    """A batch of passages of one width."""

    columns: dict[str, np.ndarray]  # each `[batch, width, ...]`
    encoder: NetworkInputs  # for a fine-tuned encoder; empty without one
    lengths: np.ndarray
    places: np.ndarray  # `[batch, width]`: each word's number in the text; -1 unless it is kept


class Inputs:
    """Turns sentences into what a tagger reads: ids, spellings, vectors and an encoder's layers."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        network: Network | None,
        vectors: WordTable | None,
    ) -> None:
        self._config, self.network, self.vectors = config, network, vectors
        self.lexicon = Lexicon(vocabulary, spelling_of(config))
        # A fine-tuned encoder's weights are among the tagger's parameters.
        self.tuned = network.without_weights() if network and config.tagger.fine_tune else None
        self._frozen = Encoder(network) if network and not self.tuned else None
        self._lookup = vectors and Lookup(vectors.words)

    def text(self, sentences: Sequence[list[str]], cached: bool = False) -> Text:
        """Returns the sentences as a tagger reads them.

        `cached` keeps a frozen encoder's vectors on disk, for all epochs and runs.
        """
        forms = list(itertools.chain(*sentences))
        tokens = [as_token(form, self._config.data) for form in forms]
        ids = self.lexicon.ids.encode(tokens)
        columns: dict[str, np.ndarray] = {"ids": self.lexicon.vocabulary.known(ids)}
        if (spellings := self.lexicon.spellings(ids)) is not None:
            columns["spellings"] = spellings
        if self.vectors and self._lookup:
            rows = self._lookup(tokens)
            columns["vectors"] = _scaled(self.vectors.matrix[rows]) * (rows[:, None] >= 0)
        if self._frozen and cached:
            columns["layers"] = self._cached_layers(sentences)
        elif self._frozen:
            columns["layers"] = np.concatenate(list(self._layers(sentences)))

        units: list[Units] = []
        limit = self._config.window
        sizes = iter([1] * len(forms))
        if self.tuned:
            units, limit = self.tuned.to_units(forms), self.tuned.limit
            sizes = map(len, units)
        by_sentence = [list(itertools.islice(sizes, len(words))) for words in sentences if words]
        return Text(ids, columns, units, list(itertools.chain(*passages(by_sentence, limit))))

    def examples(self, text: Text, batch: Sequence[Passage], rows: int) -> Examples:
        """Returns a batch of `rows` examples: those passages of a text, and then empty rows."""
        width, lengths = batch[0].width, np.zeros(rows, np.int32)
        numbers = np.zeros((rows, width), np.int32)  # of the words that are read
        places = np.full((rows, width), -1, np.int32)
        for row, (words, kept, _) in enumerate(batch):
            numbers[row, : len(words)], lengths[row] = words, len(words)
            places[row, kept.start - words.start : kept.stop - words.start] = kept
        encoder: NetworkInputs = ()
        if self.tuned:
            units = [text.units[passage.read.start : passage.read.stop] for passage in batch]
            units += [[]] * (rows - len(batch))
            encoder = self.tuned.inputs(units, width, self._config.tagger.piece)
        columns = {name: np.asarray(column[numbers]) for name, column in text.columns.items()}
        return Examples(columns, encoder, lengths, places)

    def _layers(self, sentences: Sequence[list[str]]) -> Iterator[np.ndarray]:
        """Yields each sentence's `[words, layers, features]`, in float16 since they are large."""
        assert self._frozen
        largest = np.finfo(np.float16).max
        with progress_bar("encoding", len(sentences), unit=" sentences", delay=1) as bar:
            for _, vectors in encode_stream(
                self._frozen, sentences, "all", self._config.tagger.piece
            ):
                yield vectors[1:].clip(-largest, largest).astype("<f2")
                bar.update()

    def _cached_layers(self, sentences: Sequence[list[str]]) -> np.ndarray:
        """Returns `[words, layers, features]` from a file in the cache, which it may write."""
        assert self.network
        key = [_FEATURES_VERSION, self.network.fingerprint, self._config.tagger.piece, sentences]
        name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
        path = files.cache_folder() / "layers" / f"{name}.f16"
        shape = (sum(map(len, sentences)), self.network.layers, self.network.features)
        with os_errors(f"write to the cache {path.parent}", files.CACHE_FIX):
            if not path.exists() or path.stat().st_size != 2 * math.prod(shape):
                with files.atomically(path) as scratch, scratch.open("wb") as file:
                    file.writelines(layers.tobytes() for layers in self._layers(sentences))
            return np.memmap(path, "<f2", "r", shape=shape)


def _scaled(vectors: np.ndarray) -> np.ndarray:
    """Returns each vector scaled to a mean square of 1, since vector files differ in scale."""
    sizes = np.sqrt(np.mean(np.square(vectors, dtype=float), 1, keepdims=True))
    return (vectors / np.where(sizes > 0, sizes, 1)).astype(np.float32)
