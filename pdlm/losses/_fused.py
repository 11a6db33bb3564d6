"""The output layer and its exact loss in one pass over blocks of tokens."""

import functools
import math
from collections.abc import Sequence

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from pdlm.losses._exact import shift, shifted_loss
from pdlm.losses._family import Family, as_family, checked_power
from pdlm.losses._math import RULED_OUT, widen

# A block holds about this many scores, but enough tokens to keep its products efficient.
_BLOCK_SCORES = 2**23
_FEWEST_BLOCK_TOKENS, _MOST_BLOCK_TOKENS = 128, 512

Arrays = tuple[Array, ...]


def fused_loss(
    hidden: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    divergence: str | Family = "kl",
    power: ArrayLike = 1.0,
) -> Array:
    """Returns the weighted mean of the exact loss of `hidden @ table.T + bias`.

    Scores exist for at most 512 tokens at a time, under `jax.grad` too: a block's
    gradient is formed while its scores are at hand, so nothing is recomputed. Products
    run in the precision of `hidden`; sums and gradients accumulate in at least float32.

    >>> hidden, table = jnp.ones((2, 5, 3)), jnp.zeros((4, 3))
    >>> print(f"{fused_loss(hidden, table, jnp.zeros((2, 5), int)):.4f}")  # log 4
    1.3863

    Args:
        hidden: Hidden vectors, `[..., features]`.
        table: Output embeddings, `[vocabulary, features]`.
        labels: Integer targets, `[...]`.
        bias: Added to the scores, `[vocabulary]`.
        weights: Token weights, `[...]`. A weight of 0 masks its token, whatever its
            vector and label hold; if all are 0 the result is 0.
        divergence: A family's name, such as "kl" or "gamma", or a `Family`.
        power: t > 0, a scalar that may be traced. kl ignores it.

    Returns:
        A scalar.
    """
    hidden, table, labels = jnp.asarray(hidden), widen(table), jnp.asarray(labels)
    chex.assert_type(hidden, float)
    chex.assert_shape(table, (None, hidden.shape[-1]))
    chex.assert_shape(labels, hidden.shape[:-1])
    family = as_family(divergence)
    dtype = jnp.result_type(hidden, table)
    t = checked_power(family, power, dtype)
    bias = jnp.zeros(len(table), dtype) if bias is None else jnp.asarray(bias, dtype)
    chex.assert_shape(bias, (len(table),))
    weights = jnp.broadcast_to(jnp.asarray(1 if weights is None else weights, dtype), labels.shape)

    total = weights.sum()
    shares = weights / jnp.where(total == 0, 1, total)
    hidden = jnp.where(weights[..., None] != 0, hidden, 0)
    chex.assert_type(labels, int)

    most = 2 ** round(math.log2(_BLOCK_SCORES / len(table)))  # divides the usual batches
    most = min(max(most, _FEWEST_BLOCK_TOKENS), _MOST_BLOCK_TOKENS)
    blocks = max(-(-labels.size // most), 1)
    size = max(-(-labels.size // blocks), 1)

    def split(x: Array) -> Array:
        x = x.reshape(labels.size, *x.shape[labels.ndim :])
        x = jnp.pad(x, [(0, blocks * size - len(x))] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(blocks, size, *x.shape[1:])

    # Masked tokens have zero vectors by now; the likeliest word gives them a finite loss.
    shares = split(shares)
    targets = jnp.where(shares != 0, split(labels), jnp.argmax(bias))
    return _total(family, table.astype(dtype), bias, t, split(hidden), shares, targets)


def _block_scores(vectors: Array, rows: Array, bias: Array, labels: Array) -> tuple[Array, Array]:
    logits = jnp.einsum("td,vd->tv", vectors, rows, preferred_element_type=bias.dtype) + bias
    target, scores = shift(logits, labels)
    return target, jnp.maximum(scores, RULED_OUT)


def _block_loss(family: Family, target: Array, scores: Array, power: Array, shares: Array) -> Array:
    loss = shifted_loss(family, target, scores, power)
    return jnp.sum(jnp.where(shares != 0, shares * loss, 0))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(
    family: Family,
    table: Array,
    bias: Array,
    power: Array,
    hidden: Array,
    shares: Array,
    labels: Array,
) -> Array:
    rows = table.astype(hidden.dtype)

    def block(inputs: tuple[Array, Array, Array]) -> Array:
        vectors, shares, labels = inputs
        return _block_loss(family, *_block_scores(vectors, rows, bias, labels), power, shares)

    return jax.lax.map(block, (hidden, shares, labels)).sum()


def _total_jvp(
    family: Family, primals: Sequence[Array], tangents: Sequence[Array | SymbolicZero]
) -> tuple[Array, Array]:
    table, bias, power, hidden, shares, labels = primals
    rows = table.astype(hidden.dtype)
    # Axes are named, since after a `.T` XLA multiplies in float32 on CPUs.
    matmul = functools.partial(jnp.tensordot, preferred_element_type=table.dtype)

    def block(sums: Arrays, inputs: tuple[Array, Array, Array]) -> tuple[Arrays, Arrays]:
        vectors, shares, labels = inputs
        # Varying like the block, or `shard_map` would sum its gradient over devices twice.
        local_power = power + jnp.zeros_like(shares, shape=())
        loss, (d_target, d_scores, d_power, d_shares) = jax.value_and_grad(
            _block_loss, (1, 2, 3, 4)
        )(family, *_block_scores(vectors, rows, bias, labels), local_power, shares)
        # A comparison fuses with the pass before it; a scatter would need a matrix of zeros.
        d_scores += (jnp.arange(len(rows)) == labels[:, None]) * d_target[:, None]
        d_bias, d_scores = d_scores.sum(0), d_scores.astype(hidden.dtype)
        added = (matmul(vectors, d_scores, (0, 0)), d_bias, d_power)
        return jax.tree.map(jnp.add, sums, added), (loss, matmul(d_scores, rows, (1, 0)), d_shares)

    zeros = tuple(jnp.zeros_like(shares, shape=x.shape) for x in (rows.T, bias, power))
    (d_columns, d_bias, d_power), (losses, d_hidden, d_shares) = jax.lax.scan(
        block, zeros, (hidden, shares, labels)
    )
    pairs = zip((d_columns.T, d_bias, d_power, d_hidden, d_shares), tangents[:5], strict=True)
    slopes = [jnp.sum(grad * dx) for grad, dx in pairs if not isinstance(dx, SymbolicZero)]
    return losses.sum(), sum(slopes, jnp.zeros_like(losses, shape=()))


_total.defjvp(_total_jvp, symbolic_zeros=True)
