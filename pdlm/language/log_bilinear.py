"""The log-bilinear task: a language model on shuffled contexts, since it has no state."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Corpus, SpelledWindow, Window
from pdlm.language.task import LanguageModelTask
from pdlm.language.teacher import Inputs
from pdlm.models import Keys, ModelState, Params, Tokens
from pdlm.objective import Context
from pdlm.training import CLEAN, Batch, Examples, Prediction

_MOST_NORMALIZER_BITS = 24
_HASH = np.uint32(2654435761)  # Knuth's multiplier. Checkpoints depend on it.


class LogBilinearTask(LanguageModelTask):
    """An example is `window` words and the one that follows. See `Task` for the methods."""

    def __init__(self, config: Config, corpus: Corpus) -> None:
        super().__init__(config, corpus)
        self._text, self.positions = np.asarray(corpus.splits["train"]), config.batch_size
        self._bits = min(len(self._text).bit_length(), _MOST_NORMALIZER_BITS)

    def init(self, key: Array) -> Params:
        params = super().init(key)
        if self._config.model.learned_normalizer:
            params["tables"]["log_normalizers"] = jnp.zeros(2**self._bits, jnp.float32)
        return params

    def fresh_carry(self) -> ModelState:
        return ()

    def steps(self, seed: int, epoch: int) -> int:
        return -(-len(self._text) // self._config.batch_size)

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        size, total = self._config.batch_size, len(self._text)
        # A stride with no factor in common visits every token once, and needs no table.
        stride, first = np.random.default_rng([seed, epoch]).integers(total // 4, total, 2).tolist()
        while math.gcd(stride, total) != 1:
            stride += 1
        wrong = self._replacements(seed)
        for index in range(cursor, self.steps(seed, epoch)):
            start, turns = (first + index * size * stride) % total, np.arange(size)
            targets = (start + turns * stride) % total
            places = targets[:, None] + np.arange(-self._config.window, 1)
            words = np.where(places < 0, self._vocabulary.bos, self._text[np.maximum(places, 0)])
            counts = (index * size + turns < total) & self._train.mask[targets]
            words = self._vocabulary.known(words)
            self._drop_words(words, seed, epoch, index)
            if wrong is not None:
                words[:, -1] = np.where(wrong[targets] == CLEAN, words[:, -1], wrong[targets])
            yield Batch(Window(words, counts.astype(np.int32)), np.ones(size, np.float32))

    def inputs(self, examples: Examples) -> Inputs:
        words = jnp.asarray(examples.words[:, :-1])
        return Inputs(words, jnp.full(len(words), words.shape[1]), None, predicted=1)

    def rows(self, examples: Window | SpelledWindow) -> dict[str, Array]:
        context = jnp.asarray(examples.words[:, :-1])
        if not self._config.model.learned_normalizer:
            return {"words": context}
        code = jnp.zeros(len(context), jnp.uint32)
        for word in context.astype(jnp.uint32).T:
            code = (code ^ (code >> 15) ^ word) * _HASH
        return {"words": context, "log_normalizers": (code >> (32 - self._bits))[:, None]}

    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: Window | SpelledWindow,
        carry: ModelState,
        keys: Keys,
    ) -> Prediction:
        words, lengths = jnp.asarray(examples.words), jnp.asarray(examples.lengths)
        previous, targets = words[:, -2:-1], words[:, -1:]
        earlier, last = vectors["words"][:, :-1], vectors["words"][:, -1:]
        tokens = Tokens(previous, last, lengths, keys)
        hidden, _, penalty = self._network.apply(model, tokens, earlier)
        weights = lengths[:, None].astype(jnp.float32)
        log_z = vectors.get("log_normalizers", 0.0)
        context = Context(*(x[:, -1:] for x in Context.along(words[:, :-1])))
        return Prediction(hidden, targets, weights, context, penalty, (), log_z)
