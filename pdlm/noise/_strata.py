"""Drawing k distinct words by systematic sampling.

Each word's chance of being among the k is laid out on a line, end to end. The line is k strata
long, and a draw takes the word at the same random place of every stratum. No word is longer than a
stratum, so none is taken twice.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from pdlm.noise._tables import Integers

STRATUM = 2**32  # units. Lengths are integers, since float32 sums would lose the rarest words.
_LEAST_UNITS = 4
_NEARLY_SURE = 1 - 1e-6  # A longer word counts as sure, so that rounding cannot overfill a stratum.


class Strata(NamedTuple):
    """The line of words. Checkpoints hold its fields by name."""

    words: Array  # [possible words] in their order on the line
    last_units: Array  # [possible words] where each ends, within the stratum that it ends in
    firsts: Array  # [k + 1] the word at the start of each stratum, as a place in `words`

    @classmethod
    def of(cls, lengths: Integers) -> "Strata":
        """Lays out words of these lengths, in a fixed order that is unrelated to their counts."""
        words = np.random.default_rng(0).permutation(np.flatnonzero(lengths))
        ends = np.cumsum(lengths[words])
        firsts = np.searchsorted(ends, np.arange(0, ends[-1] + 1, STRATUM), side="right")
        return cls(
            jnp.asarray(words.astype(np.int32)),
            jnp.asarray(((ends - 1) % STRATUM).astype(np.uint32)),
            jnp.asarray(firsts.astype(np.int32)),
        )

    def words_at(self, unit: Array) -> Array:
        """Returns the word that covers this unit of each stratum, by k binary searches."""
        steps = len(self.words).bit_length()

        def skip_words_that_end_earlier(step: int, place: Array) -> Array:
            probe = place + (1 << (steps - 1 - step))
            can_skip = (probe <= self.firsts[1:]) & (self.last_units[probe - 1] < unit)
            return jnp.where(can_skip, probe, place)

        places = jax.lax.fori_loop(0, steps, skip_words_that_end_earlier, self.firsts[:-1])
        return self.words[places]


def lengths_for(q: NDArray[np.float64], samples: int) -> Integers:
    """Returns min(1, c q) for each word, in units, where c makes them fill `samples` strata."""
    lengths = np.where(q > 0, STRATUM, 0).astype(np.int64)
    possible = np.count_nonzero(q)
    if samples >= possible:
        return lengths
    order = np.argsort(-q, kind="stable")[:possible]
    ranked = np.maximum(q[order], _LEAST_UNITS / STRATUM / samples)
    from_here_on = np.cumsum(ranked[::-1])[::-1]

    # A word is sure to be drawn if its share of the strata that are left would fill one.
    shares = (samples - np.arange(samples)) * ranked[:samples] / from_here_on[:samples]
    is_sure = np.append(shares[:-1] >= _NEARLY_SURE, False)  # The others need a stratum.
    sure = int(np.argmin(is_sure))
    running = np.cumsum(ranked[sure:])
    ends = np.floor(running / running[-1] * ((samples - sure) * STRATUM)).astype(np.int64)
    lengths[order[sure:]] = np.diff(ends, prepend=0)
    return lengths
