"""The `Noise` sampler, and the functions that build one."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy.typing import ArrayLike as HostArrayLike
from numpy.typing import NDArray

from pdlm.noise._tables import alias_tables, neighbours

StoredArrays = Mapping[str, Any]  # a pytree from a checkpoint


class _Bigrams(NamedTuple):
    """The words seen after each word, as the rows of a sparse matrix."""

    offsets: Array  # [vocabulary + 1] where each row starts
    share: Array  # [vocabulary] the mass that a row holds; the unigram has the rest
    words: Array  # [pairs] ascending within a row
    mass: Array  # [pairs] sums to `share` over a row
    threshold: Array  # [pairs]
    alias: Array  # [pairs]


class Noise(NamedTuple):
    """A distribution over word ids. Its methods are public; its fields are not."""

    log_q: Array
    threshold: Array
    alias: Array
    bigrams: _Bigrams | None = None

    def sample(
        self, key: Array, shape: tuple[int, ...], previous: ArrayLike | None = None
    ) -> Array:
        """Draws word ids, with replacement.

        Args:
            key: A PRNG key.
            shape: `(k,)` for samples that a batch shares; `(..., k)` for samples per token.
            previous: For bigram noise, the word before; broadcasts to `shape`.
        """
        keys = jax.random.split(key, 5)
        # A flat draw gives the same words, and a CPU vectorises it even if k is small.
        flat = (int(np.prod(shape)),)
        words = _draw(keys[:2], flat, 0, len(self.log_q), self.threshold, self.alias)
        if (pairs := self.bigrams) is None:
            return words.reshape(shape)
        previous = jnp.broadcast_to(_required(previous), shape).ravel()
        start, stop = pairs.offsets[previous], pairs.offsets[previous + 1]
        places = _draw(keys[2:4], flat, start, stop, pairs.threshold, pairs.alias)
        is_from_bigram = jax.random.uniform(keys[4], flat) < pairs.share[previous]
        return jnp.where(is_from_bigram, pairs.words[places], words).reshape(shape)

    def log_prob(self, words: ArrayLike, previous: ArrayLike | None = None) -> Array:
        """Returns each word's log-probability. Bigram noise needs the `previous` word too."""
        if (pairs := self.bigrams) is None:
            return self.log_q[_as_ids(words)]
        words, previous = jnp.broadcast_arrays(_as_ids(words), _required(previous))
        start, stop = pairs.offsets[previous], pairs.offsets[previous + 1]

        # A binary search for each word in the row of its previous word.
        steps = len(self.log_q).bit_length()

        def narrow(step: int, place: Array) -> Array:
            probe = place + (1 << (steps - 1 - step))
            return jnp.where((probe < stop) & (pairs.words[probe] <= words), probe, place)

        place = jax.lax.fori_loop(0, steps, narrow, start)
        seen = jnp.where((place < stop) & (pairs.words[place] == words), pairs.mass[place], 0)
        return jnp.log(seen + (1 - pairs.share[previous]) * jnp.exp(self.log_q[words]))

    def log_probs(self, previous: ArrayLike | None = None) -> Array:
        """Returns the log-probability of every word: the `log_q` that `calibrate_logits` takes.

        The shape is `[vocabulary]`. For bigram noise it is `previous.shape + [vocabulary]`.
        """
        if (pairs := self.bigrams) is None:
            return self.log_q

        @functools.partial(jnp.vectorize, signature="()->(v)")
        def row(word: Array) -> Array:
            places = pairs.offsets[word] + jnp.arange(min(len(self.log_q), len(pairs.words)))
            seen = jnp.where(places < pairs.offsets[word + 1], pairs.mass[places], 0)
            backoff = (1 - pairs.share[word]) * jnp.exp(self.log_q)
            return jnp.log(backoff.at[pairs.words[places]].add(seen))

        return row(_required(previous))


def _required(previous: ArrayLike | None) -> Array:
    if previous is None:
        raise ValueError("bigram noise depends on the word before: pass `previous`")
    return _as_ids(previous)


def _as_ids(ids: ArrayLike) -> Array:
    """Returns integers as int32, since `id + 1` overflows at the top of a narrower type."""
    array = jnp.asarray(ids)
    return array.astype(jnp.int32) if jnp.issubdtype(array.dtype, jnp.integer) else array


def _draw(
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


def _non_negative(values: HostArrayLike, name: str) -> NDArray[np.float64]:
    array = np.asarray(values, np.float64)
    if array.ndim != 1 or not array.size or not np.isfinite(array).all() or array.min() < 0:
        raise ValueError(f"{name} must be one finite number, 0 or more, for each word")
    return array


def from_weights(weights: HostArrayLike) -> Noise:
    """Returns noise proportional to `weights`. A word of weight 0 is never drawn."""
    values = _non_negative(weights, "weights")
    if not values.any():
        raise ValueError("weights are all 0: at least one word must be possible")
    values = values / values.max()
    q = values / values.sum()
    units = np.ceil(q * (2**61 // len(q))).astype(np.int64)
    threshold, alias = alias_tables(units, np.array([0, len(q)]))
    with np.errstate(divide="ignore"):
        return Noise(jnp.asarray(np.log(q)), jnp.asarray(threshold), jnp.asarray(alias))


def unigram(counts: HostArrayLike, *, distortion: float = 1.0) -> Noise:
    """Returns noise proportional to training counts, floored at 1, to the power `distortion`.

    The floor keeps the loss of a word that training never saw finite.
    """
    log_weights = distortion * np.log(np.maximum(_non_negative(counts, "counts"), 1))
    return from_weights(np.exp(log_weights - log_weights.max()))


def uniform(size: int) -> Noise:
    """Returns noise that gives each of `size` words the same probability."""
    return from_weights(np.ones(size))


def log_uniform(size: int) -> Noise:
    """Returns Zipf-like noise, for ids that are sorted by falling frequency.

    q(i) = log((i + 2) / (i + 1)) / log(size + 1)
    """
    return from_weights(np.log1p(1 / (np.arange(size) + 1.0)))


def bigram(
    tokens: HostArrayLike, base: Noise, *, weight: float = 0.5, max_pairs: int = 2**22
) -> Noise:
    """Returns noise that depends on the word before: `weight` × bigram + (1 - `weight`) × `base`.

    Args:
        tokens: The training text, as ids.
        base: The distribution to interpolate with, usually `unigram`.
        weight: The bigram's share, at least 0 and below 1.
        max_pairs: Bounds time and memory. Of a longer text, this many pairs are counted, in
            evenly spaced stretches.
    """
    ids, size = np.asarray(tokens), len(base.log_q)
    if not 0 <= weight < 1:
        raise ValueError(f"weight must be at least 0 and below 1, not {weight}")
    if ids.ndim != 1 or ids.dtype.kind not in "iu" or min(len(ids) - 1, max_pairs) < 1:
        raise ValueError("tokens must be a sequence of two or more ids, and max_pairs above 0")
    seen = neighbours(ids, int(min(max_pairs, len(ids))))
    if seen.min() < 0 or seen.max() >= size:
        raise ValueError(f"tokens must be ids from 0 to {size - 1}, as in `base`")
    first, second = seen
    pairs, counts = np.unique(first * size + second, return_counts=True)
    previous, words = np.divmod(pairs, size)
    offsets = np.searchsorted(previous, np.arange(size + 1))
    mass = weight * counts / np.bincount(first)[previous]
    threshold, alias = alias_tables(counts, offsets)
    bigrams = _Bigrams(
        offsets=jnp.asarray(offsets.astype(np.int32)),
        share=jnp.asarray(np.bincount(previous, mass, size)),
        words=jnp.asarray(words.astype(np.int32)),
        mass=jnp.asarray(mass),
        threshold=jnp.asarray(threshold),
        alias=jnp.asarray(alias),
    )
    return base._replace(bigrams=bigrams)


def restore_noise(arrays: StoredArrays) -> Noise:
    """Returns the noise whose tables a checkpoint holds, by field name."""
    bigrams = _Bigrams(**arrays["bigrams"]) if "bigrams" in arrays else None
    return Noise(arrays["log_q"], arrays["threshold"], arrays["alias"], bigrams)
