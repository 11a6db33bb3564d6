"""The task of a model that sees only a window: shuffled rows of packed texts."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Corpus, Ids, packing
from pdlm.language.kind import LanguageKind
from pdlm.language.long_records import fit_records
from pdlm.language.network import CausalNetwork
from pdlm.language.task import LanguageModelTask
from pdlm.language.teacher import Inputs
from pdlm.models import INITIAL_STDDEV, Keys, ModelState, Params, Tokens
from pdlm.objective import Context
from pdlm.system import memory
from pdlm.training import CLEAN, Batch, Examples, Prediction


class PackedRows(NamedTuple):
    """A batch, `[batch, window]`. No token sees beyond the last position 0 before it."""

    words: Ids
    targets: Ids
    positions: Ids
    weights: np.ndarray
    lengths: Ids  # [batch]


def _require_room_for_positions(config: Config) -> None:
    """Refuses a table of positions that cannot fit, with its gradient and Adam's two moments."""
    positions = config.transformer.positions
    if positions and not config.transformer.rotary:
        copies = 4 if config.optimizer.name == "adamw" else 2
        needed = copies * positions * config.model.features * np.float32().nbytes
        fix = f"Lower transformer.positions={positions}, or set transformer.rotary=true."
        memory.require(needed, "The table of positions", fix)


class PackedTask(LanguageModelTask):
    """Nothing is carried from step to step. See `Task` for the methods."""

    table_bound = 3**0.5 * INITIAL_STDDEV

    def __init__(self, config: Config, corpus: Corpus) -> None:
        _require_room_for_positions(config)
        super().__init__(config, corpus)
        # The readout's network may multiply in another precision.
        self._network = CausalNetwork(LanguageKind.of(config), config, self._network.lexicon)
        self._window, is_long = fit_records(config, corpus)
        self.positions = config.batch_size * self._window
        is_trained = self._train.mask
        if config.data.long_records == "drop" and is_long.any():
            is_trained = is_trained & np.repeat(~is_long, self._train.lengths)
        pieces = [
            piece
            for piece in packing.pieces_of(self._train.streams(), self._window, self._window)
            if is_trained[piece.start : piece.stop].any()
        ]
        self._rows = packing.packed(pieces, self._window)

    def fresh_carry(self) -> ModelState:
        return ()

    def steps(self, seed: int, epoch: int) -> int:
        return -(-len(self._rows) // self._config.batch_size)

    def batches(self, seed: int, epoch: int, cursor: int) -> Iterator[Batch]:
        size, vocabulary = self._config.batch_size, self._vocabulary
        order = np.random.default_rng([seed, epoch]).permutation(len(self._rows))
        wrong = self._replacements(seed)
        for index in range(cursor, self.steps(seed, epoch)):
            rows = [self._rows[row] for row in order[index * size : (index + 1) * size]]
            layout = packing.laid_out(rows, self._train.ids, (size, self._window))
            counts = (layout.places != packing.NOWHERE) & self._train.mask[layout.places]
            targets = vocabulary.known(layout.targets)
            self._drop_words(targets, seed, epoch, index)
            words = vocabulary.known(layout.inputs(targets))
            if wrong is not None:
                targets = np.where(wrong[layout.places] == CLEAN, targets, wrong[layout.places])
            weights = counts.astype(np.float32)
            examples = PackedRows(words, targets, layout.positions, weights, layout.lengths)
            yield Batch(examples, np.ones(size, np.float32))

    def inputs(self, examples: Examples) -> Inputs:
        return Inputs(examples.words, examples.lengths, examples.positions, self._window)

    def apply(
        self,
        model: Params,
        vectors: dict[str, Array],
        examples: Examples,
        carry: ModelState,
        keys: Keys,
    ) -> Prediction:
        words, targets, positions, weights, lengths = map(jnp.asarray, examples)
        tokens = Tokens(words, vectors["words"], lengths, keys)
        hidden = self._network.apply_packed(model, tokens, positions)
        return Prediction(hidden, targets, weights, Context.packed(words, positions), 0.0, ())
