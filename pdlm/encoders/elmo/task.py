"""Pre-training ELMo: each word is predicted from its left and, apart, from its right."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Corpus, Lexicon, Stream, Window, cut_window
from pdlm.encoders._pretraining import Outcomes, PretrainingTask
from pdlm.models import ELMo, Keys, Params
from pdlm.training import Prediction, initial_tables


class ELMoTask(PretrainingTask):
    """A chunk is `window` words and the one before. The two directions are joined along time."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        counts = corpus.vocabulary.expected_counts(config.data.word_dropout)
        super().__init__(config, corpus, "outputs", counts)
        self._lexicon = Lexicon(corpus.vocabulary, config.characters)
        self._lexicon.ids.encode(corpus.unknown_words)
        assert self._lexicon.speller
        sizes = self._lexicon.speller.sizes
        self._model = ELMo(config.model, config.characters, sizes, config.dtype)

    def init(self, key: Array) -> Params:
        table_key, model_key = jax.random.split(key)
        example = self.examples("train", [0], 1, 0, 0)
        return {
            "tables": initial_tables(table_key, self._config.model, self._counts, ["outputs"]),
            "model": self._model.init(model_key, example.spellings, example.lengths)["params"],
        }

    def chunks(self, split: str) -> int:
        return -(-len(self._corpus.splits[split]) // self._config.window)

    def examples(self, split: str, chunks: Sequence[int], rows: int, seed: int, epoch: int) -> Any:
        window = self._lexicon.spelled(self._window(split, chunks, rows))
        if split == "train" and self._config.data.word_dropout:
            self._corpus.vocabulary.drop(window.words, seed, epoch, chunks[0])
        return window

    def targets(self, split: str, chunks: Sequence[int], examples: Any) -> np.ndarray:
        words = self._window(split, chunks, len(examples.words)).words
        return np.concatenate([words[:, 1:], words[:, :-1]], 1)

    def rows(self, examples: Any) -> dict[str, Array]:
        return {}

    def predict(
        self, model: Any, vectors: dict[str, Array], examples: Any, keys: Keys | None
    ) -> tuple[Prediction, Outcomes]:
        read: Any = self._model.apply(
            {"params": model}, examples.spellings, examples.lengths + 1, keys
        )
        earlier, later = examples.words[:, :-1], examples.words[:, 1:]
        real = (jnp.arange(later.shape[1]) < examples.lengths[:, None]).astype(jnp.float32)
        hidden, targets, weights, previous = (
            jnp.concatenate(both, 1)
            for both in (
                (read.forward[:, :-1, -1], read.backward[:, 1:, -1]),
                (later, earlier),
                (real, real),
                (earlier, later),  # Noise may depend only on a word that the model has seen.
            )
        )
        return Prediction(hidden, targets, weights, previous, jnp.zeros(()), ()), {}

    def _window(self, split: str, chunks: Sequence[int], rows: int) -> Window:
        text, size = self._corpus.splits[split], self._config.window
        streams = [
            Stream(text[start - 1] if start else self._corpus.vocabulary.eos, text[start:][:size])
            for start in (chunk * size for chunk in chunks)
        ]
        return cut_window(streams + [Stream(0, text[:0])] * (rows - len(chunks)), 0, size, size)
