"""The readout of a model that sees only a window: texts are cut to fit it, and packed into rows."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm.config import Config
from pdlm.data import Examples, Ids, Stream, Vocabulary, packing
from pdlm.language.kind import LanguageKind
from pdlm.language.readout import Readout
from pdlm.models import Tokens, WindowedModel
from pdlm.objective import Context
from pdlm.system import parallel
from pdlm.training import Weights

_NARROWEST = 128  # tokens in a row. Each width is a compilation, and a wide one costs attention.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 1024, 16_384  # that a device reads at once


class _Rows(NamedTuple):
    """Packed rows, and the places in each that are to be scored."""

    words: Ids  # [rows, width]
    positions: Ids
    lengths: Ids  # [rows]
    chosen: Ids  # [rows, scored]
    targets: Ids


class PackedReadout(Readout):
    """Reads each stream in sliding windows, so a token's score does not depend on the others."""

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        super().__init__(
            dataclasses.replace(config, dtype=config.transformer.eval_dtype), vocabulary
        )
        assert self.network.windowed
        self.window, self.stride = self.network.windowed.window, self.network.windowed.stride
        self._how_to_shrink = f"Lower transformer.eval_window={self.window}, or give --window."

    def streams_of(self, text: Examples, count: int | None = None) -> list[Stream]:
        """Returns a stream for each record or file, whatever `count` is."""
        return text.streams()

    def packed_hidden(
        self, weights: Weights, words: Array, positions: Array, lengths: Array
    ) -> Array:
        """Returns the hidden vectors of packed rows."""
        tokens = Tokens(words, weights.params["tables"]["words"][words], lengths)
        return self.network.apply_packed(weights.params["model"], tokens, positions)

    def _read(
        self,
        sharded: parallel.Sharded,
        weights: Weights,
        streams: Sequence[Stream],
        temperature: float | Sequence[float],
        on_tokens: Callable[[int], object],
        columns: int,
    ) -> list[np.ndarray]:
        ids = np.concatenate([stream.ids for stream in streams])
        shared = parallel.replicate((weights, np.asarray(temperature, np.float32)))
        values = np.empty((len(ids), columns), np.float32)
        launched = ((places, sharded(shared, rows)) for rows, places in self._batches(streams, ids))
        for places, part in parallel.one_ahead(launched):
            is_new = places != packing.NOWHERE
            values[places[is_new]] = np.asarray(part)[is_new]
            on_tokens(int(is_new.sum()))
        return np.split(values, np.cumsum([len(stream.ids) for stream in streams])[:-1])

    def _batches(self, streams: Sequence[Stream], ids: Ids) -> Iterator[tuple[_Rows, np.ndarray]]:
        """Yields rows, each time with the index in `ids` of each target that they score."""
        pieces = list(packing.pieces_of(streams, self.window, self.stride))
        longest = max((piece.length for piece in pieces), default=1)
        width = min(max(_power_of_two(longest), _NARROWEST), self.window)
        rows = packing.packed(pieces, width)
        tokens = _CPU_TOKENS if jax.default_backend() == "cpu" else _ACCELERATOR_TOKENS
        most = max(tokens // width, 1) * parallel.device_count()
        count = parallel.padded_size(min(most, _power_of_two(len(rows))))
        for first in range(0, len(rows), count):
            layout = packing.laid_out(rows[first : first + count], ids, (count, width))
            is_old = layout.places == packing.NOWHERE
            # The output layer skips the tokens that a window has in common with the one before.
            scored = self.stride if (~is_old).sum(1).max() <= self.stride else width
            chosen = np.argsort(is_old, 1, kind="stable")[:, :scored].astype(np.int32)
            words = self.vocabulary.known(layout.inputs(layout.targets))
            targets = self.vocabulary.known(np.take_along_axis(layout.targets, chosen, 1))
            batch = _Rows(words, layout.positions, layout.lengths, chosen, targets)
            yield batch, np.take_along_axis(layout.places, chosen, 1)

    def _read_window(
        self, read_block: Callable[..., Array], shared: parallel.Tree, rows: parallel.Tree
    ) -> parallel.Tree:
        weights, temperature = shared
        hidden = self.packed_hidden(weights, rows.words, rows.positions, rows.lengths)
        context = Context.packed(rows.words, rows.positions)
        each_row = jnp.arange(len(hidden))[:, None]
        hidden, context = jax.tree.map(lambda x: x[each_row, rows.chosen], (hidden, context))
        values = self.scorer.in_blocks(
            read_block, weights, temperature, hidden, context, rows.targets
        )
        return parallel.gather(values)


def readout_for(config: Config, vocabulary: Vocabulary) -> Readout:
    """Returns the readout that suits a language model."""
    is_windowed = isinstance(LanguageKind.of(config).model(config), WindowedModel)
    return (PackedReadout if is_windowed else Readout)(config, vocabulary)


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
