"""From sentences to a tagger's batches, by whichever representations it reads."""

import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from pdlm.config import Config
from pdlm.data import Ids, Lexicon, Vocabulary, WordTable, as_token
from pdlm.encoders._encoder import Encoder, read
from pdlm.encoders._network import Network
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
    cut: list[Any]  # the words as an encoder that is fine-tuned reads them
    passages: list[Passage]


class Examples(NamedTuple):
    """A batch of passages of one width."""

    columns: dict[str, Any]  # each `[batch, width, ...]`
    encoder: Any  # the inputs of one that is fine-tuned
    lengths: Any
    places: Any  # `[batch, width]`: each word's number in the text; -1 unless it is kept


class Inputs:
    """What a tagger reads besides its own parameters. All of it is stored with the run."""

    def __init__(
        self,
        config: Config,
        vocabulary: Vocabulary,
        network: Network | None,
        vectors: WordTable | None,
    ) -> None:
        self._config, self.network, self.vectors = config, network, vectors
        self.lexicon = Lexicon(vocabulary, spelling_of(config))
        self.tuned = network if config.tagger.fine_tune else None
        self._frozen = Encoder(network) if network and not self.tuned else None
        self._lookup = vectors and Lookup(vectors.words)

    def text(self, sentences: Sequence[list[str]], cached: bool = False) -> Text:
        """`cached` keeps a frozen encoder's vectors on disk, for all epochs and runs."""
        forms = list(itertools.chain(*sentences))
        tokens = [as_token(form, self._config.data) for form in forms]
        ids = self.lexicon.ids.encode(tokens)
        columns: dict[str, Any] = {"ids": self.lexicon.vocabulary.known(ids)}
        if self.lexicon.speller:
            columns["spellings"] = self.lexicon.spellings(ids)
        if self.vectors and self._lookup:
            rows = self._lookup(tokens)
            columns["vectors"] = _scaled(self.vectors.matrix[rows]) * (rows[:, None] >= 0)
        if self._frozen and cached:
            columns["layers"] = self._cached_layers(sentences)
        elif self._frozen:
            columns["layers"] = np.concatenate(list(self._layers(sentences)))

        cut, limit = [], self._config.window
        sizes = iter([1] * len(forms))
        if self.tuned:
            cut, limit = self.tuned.cut(forms), self.tuned.limit
            sizes = map(len, cut)
        by_sentence = [list(itertools.islice(sizes, len(words))) for words in sentences if words]
        return Text(ids, columns, cut, list(itertools.chain(*passages(by_sentence, limit))))

    def examples(self, text: Text, batch: Sequence[Passage], rows: int) -> Examples:
        """Those passages of a text, and then empty rows."""
        width, lengths = batch[0].width, np.zeros(rows, np.int32)
        seen, places = np.zeros((rows, width), np.int32), np.full((rows, width), -1, np.int32)
        for row, (words, kept, _) in enumerate(batch):
            seen[row, : len(words)], lengths[row] = words, len(words)
            places[row, kept.start - words.start : kept.stop - words.start] = kept
        encoder = None
        if self.tuned:
            cut = [text.cut[p.read.start : p.read.stop] for p in batch] + [[]] * (rows - len(batch))
            encoder = self.tuned.inputs(cut, width, self._config.tagger.piece)
        columns = {name: np.asarray(column[seen]) for name, column in text.columns.items()}
        return Examples(columns, encoder, lengths, places)

    def _layers(self, sentences: Sequence[list[str]]) -> Iterator[np.ndarray]:
        """Each sentence's `[words, layers, features]`, in half precision since they are large."""
        assert self._frozen
        largest = np.finfo(np.float16).max
        with progress_bar("encoding", len(sentences), unit=" sentences", delay=1) as bar:
            for _, vectors in read(self._frozen, sentences, "all", self._config.tagger.piece):
                yield vectors[1:].clip(-largest, largest).astype("<f2")
                bar.update()

    def _cached_layers(self, sentences: Sequence[list[str]]) -> np.ndarray:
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
    """To a mean square of 1, since vector files differ in scale."""
    sizes = np.sqrt(np.mean(np.square(vectors, dtype=float), 1, keepdims=True))
    return (vectors / np.where(sizes > 0, sizes, 1)).astype(np.float32)
