"""The words seen after each context, for bigram and trigram noise."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pdlm.noise._tables import Integers, alias_tables


def draw_by_alias(
    keys: Array,
    shape: tuple[int, ...],
    start: ArrayLike,
    stop: ArrayLike,
    threshold: Array,
    alias: Array,
) -> Array:
    """Draws by Walker's method: picks a cell uniformly, then keeps it or takes its alias."""
    cell_key, coin_key = keys
    cell = jax.random.randint(cell_key, shape, start, stop, jnp.int32)
    return jnp.where(jax.random.uniform(coin_key, shape) < threshold[cell], cell, alias[cell])


class NGrams(NamedTuple):
    """A sparse matrix with a row for each context. Checkpoints hold its fields by name.

    Each method mixes a row with a `backoff`: what the noise gives without this context.
    """

    offsets: Array  # [contexts + 1] where each row starts
    share: Array  # [contexts] the mass that a row holds; the backoff has the rest
    words: Array  # [entries] ascending within a row
    mass: Array  # [entries] sums to `share` over a row
    threshold: Array  # [entries]
    alias: Array  # [entries]

    @classmethod
    def counted(cls, rows: Integers, words: Integers, contexts: int, weight: float) -> "NGrams":
        """Counts each word in its context's row. A row that has any words holds `weight`."""
        size = int(words.max()) + 1
        entries, counts = np.unique(rows * size + words, return_counts=True)
        row_of_entry, word_of_entry = np.divmod(entries, size)
        offsets = np.searchsorted(row_of_entry, np.arange(contexts + 1))
        mass = weight * counts / np.bincount(rows)[row_of_entry]
        threshold, alias = alias_tables(counts, offsets)
        return cls(
            offsets=jnp.asarray(offsets.astype(np.int32)),
            share=jnp.asarray(np.bincount(row_of_entry, mass, contexts)),
            words=jnp.asarray(word_of_entry.astype(np.int32)),
            mass=jnp.asarray(mass),
            threshold=jnp.asarray(threshold),
            alias=jnp.asarray(alias),
        )

    def find(self, rows: Array, words: Array, vocabulary: int) -> tuple[Array, Array]:
        """Returns the entry of each word in its row, by a binary search, and whether it has one."""
        rows, words = jnp.broadcast_arrays(rows, words)
        start, stop = self.offsets[rows], self.offsets[rows + 1]
        steps = vocabulary.bit_length()

        def narrow(step: int, place: Array) -> Array:
            probe = place + (1 << (steps - 1 - step))
            return jnp.where((probe < stop) & (self.words[probe] <= words), probe, place)

        place = jax.lax.fori_loop(0, steps, narrow, start)
        return place, (place < stop) & (self.words[place] == words)

    def draw(self, keys: Array, rows: Array, backoff: Array) -> Array:
        """Returns a word for each of the flat `rows`, given three keys and the backoff's draws."""
        start, stop = self.offsets[rows], self.offsets[rows + 1]
        places = draw_by_alias(keys[:2], rows.shape, start, stop, self.threshold, self.alias)
        is_from_row = jax.random.uniform(keys[2], rows.shape) < self.share[rows]
        return jnp.where(is_from_row, self.words[places], backoff)

    def probability(self, rows: Array, words: Array, backoff: Array, vocabulary: int) -> Array:
        """Returns each word's probability in its row, given that under the backoff."""
        place, is_seen = self.find(rows, words, vocabulary)
        return jnp.where(is_seen, self.mass[place], 0) + (1 - self.share[rows]) * backoff

    def probabilities(self, rows: Array, backoff: Array) -> Array:
        """Returns every word's probability in each row, `[..., vocabulary]`."""

        @functools.partial(jnp.vectorize, signature="(),(v)->(v)")
        def of_row(row: Array, backoff: Array) -> Array:
            places = self.offsets[row] + jnp.arange(min(len(backoff), len(self.words)))
            seen = jnp.where(places < self.offsets[row + 1], self.mass[places], 0)
            return ((1 - self.share[row]) * backoff).at[self.words[places]].add(seen)

        return of_row(rows, backoff)
