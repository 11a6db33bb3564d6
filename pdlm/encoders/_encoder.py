"""Contextual vectors for a user's sentences."""

import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pdlm.encoders._network import Network, from_run
from pdlm.encoders._passages import Passage, batched, passages
from pdlm.encoders._sentences import Sentences, in_groups, words_of
from pdlm.encoders.bert.network import from_published
from pdlm.errors import UserError
from pdlm.models.published import ModelFiles
from pdlm.system import parallel
from pdlm.training import located, located_model

Layer = int | str | Sequence[float]

_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 4096  # in a batch, on each device


class Encoder:
    """An ELMo or a BERT; `pdlm.encoders.load` makes one.

    A sentence's vectors do not depend on what it is encoded with. One that is longer than the
    model's limit is read in overlapping windows.
    """

    def __init__(self, network: Network) -> None:
        self._network, self._params = network, parallel.replicate(network.params)
        self._sharded = parallel.Sharded(lambda *both: parallel.gather(network.apply(*both)))

    @property
    def features(self) -> int:
        """The width of a vector."""
        return self._network.features

    @property
    def layers(self) -> int:
        """The number of layers, with layer 0, which has no context."""
        return self._network.layers

    def encode(
        self, sentences: Sentences, *, layer: Layer = -1, piece: str = "first"
    ) -> list[np.ndarray]:
        """One vector a word: for each sentence, `[words, features]`.

        Args:
            sentences: Each is a list of words, or a string that is split at whitespace. One
                string alone has a sentence on each line.
            layer: A layer's index; or a weight for each layer, for their convex mix; or "all",
                which gives `[words, layers, features]`.
            piece: "first" or "last": which of a word's pieces stands for it in a BERT.
        """
        every = words_of(sentences, self._network.config.data)
        return [vectors[1:] for _, vectors in read(self, every, layer, piece)]

    def encode_sentences(self, sentences: Sentences, *, layer: Layer = -1) -> np.ndarray:
        """One vector a sentence: a BERT's `[CLS]`, or the mean of an ELMo's words."""
        every = words_of(sentences, self._network.config.data)
        found = [vectors[0] for _, vectors in read(self, every, layer, "first")]
        return np.array(found, np.float32).reshape(-1, *vector_shape(self, layer))


def load(source: str | os.PathLike[str]) -> Encoder:
    """Opens an encoder's run folder, a folder of a published model, or a name on the hub."""
    parallel.device_count()
    return Encoder(open_network(source))


def open_network(source: str | os.PathLike[str]) -> Network:
    """What `load` takes, as a network."""
    name = located_model(source) if isinstance(source, str) else located(os.fspath(source))
    if not name or (Path(name).is_absolute() and not Path(name).is_dir()):
        raise UserError(
            f"There is no encoder at {name or source!r}. Give the folder that `pdlm encoder train` "
            "wrote to, or a published model's folder. --model and tagger.encoder also take a name "
            "on the hub."
        )
    if Path(name).is_absolute() and "format_version" in ModelFiles(name).json("config.json"):
        return from_run(Path(name))
    return from_published(name)


def vector_shape(encoder: Encoder, layer: Layer) -> tuple[int, ...]:
    """The shape of one word's vector."""
    return (*_mix(layer, encoder.layers).shape[:-1], encoder.features)


def read(
    encoder: Encoder, sentences: Iterable[list[str]], layer: Layer, piece: str
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Each sentence with its vectors, `[1 + words, ...]`: its own, then its words'."""
    mix, network = _mix(layer, encoder.layers), encoder._network
    if piece not in ("first", "last"):
        raise UserError(f"piece={piece!r} is not known. Use first or last.")
    for group in in_groups(sentences):
        cut = network.cut([word for words in group for word in words])
        edges = list(itertools.pairwise(np.cumsum([0, *map(len, group)])))
        by_sentence = passages((list(map(len, cut[a:b])) for a, b in edges), network.limit)
        words = np.empty((len(cut), *vector_shape(encoder, layer)), np.float32)
        wholes = {}
        for passage, vectors in _run(encoder, cut, itertools.chain(*by_sentence), piece):
            start, kept = 1 + passage.kept.start - passage.read.start, passage.kept
            words[kept.start : kept.stop] = mix @ vectors[start : start + len(kept)]
            wholes[passage] = mix @ vectors[0]
        for sentence, (a, b), own in zip(group, edges, by_sentence, strict=True):
            whole = np.average([wholes[p] for p in own], 0, [len(p.kept) or 1 for p in own])
            yield sentence, np.concatenate([whole[None], words[a:b]], dtype=np.float32)


def _run(
    encoder: Encoder, cut: Sequence[Any], every: Iterable[Passage], piece: str
) -> Iterator[tuple[Passage, np.ndarray]]:
    devices = parallel.device_count()
    tokens = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS

    def rows(width: int) -> int:
        return max(tokens // width, 1) * devices

    batches = batched(every, rows)
    for batch in batches:
        words, width = [cut[p.read.start : p.read.stop] for p in batch], batch[0].width
        # A lone sentence should not cost a full batch.
        size = devices if len(batches) == 1 and len(batch) <= devices else rows(width)
        inputs = encoder._network.inputs(words + [[]] * (size - len(batch)), width, piece)
        with jax.enable_x64(False), parallel.explained_failures():
            vectors = np.asarray(encoder._sharded(encoder._params, inputs))
        yield from zip(batch, vectors, strict=False)


def _mix(layer: Any, count: int) -> np.ndarray:
    """What multiplies `[layers, features]` to give the vector that is asked for."""
    choices = np.eye(count, dtype=np.float32)
    if isinstance(layer, str) and layer == "all":
        return choices
    if isinstance(layer, numbers.Integral) and -count <= int(layer) < count:
        return choices[int(layer)]
    weights = np.asarray(layer)
    is_numbers = weights.shape == (count,) and weights.dtype.kind in "iuf"
    if is_numbers and weights.min() >= 0 and 0 < weights.sum() < np.inf:
        return (weights / weights.sum()).astype(np.float32)
    raise UserError(
        f"layer={layer} is not valid for this encoder: give an index from {-count} to "
        f"{count - 1}, all, or {count} weights of 0 or more, not all 0."
    )
