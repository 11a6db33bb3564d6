"""The output layer and its exact loss in one pass over blocks of tokens."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdlm.losses import _arguments
from pdlm.losses._blockwise import blockwise_mean
from pdlm.losses._exact import exact_loss
from pdlm.losses._family import Family


def fused_loss(
    hidden: ArrayLike,
    table: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
) -> Array:
    """Returns the weighted mean of the exact loss of `hidden @ table.T + bias`.

    It is `blockwise_mean` of `exact_loss`. So a device holds the scores of at most 512 tokens at a
    time, under `jax.grad` too. The tokens, the table or both may be sharded over a mesh.

    >>> hidden, table = jnp.ones((2, 5, 3)), jnp.zeros((4, 3))
    >>> print(f"{fused_loss(hidden, table, jnp.zeros((2, 5), int)):.4f}")  # log 4
    1.3863

    Args:
        hidden: Hidden vectors, `[..., features]`. Products run in their precision.
        table: Output embeddings, `[vocabulary, features]`.
        labels: Integer targets, `[...]`. One outside the vocabulary, such as -100, gives NaN
            unless `weights` masks it.
        bias: Added to the scores, `[vocabulary]`.
        weights: Token weights; broadcasts to `[...]`. A weight of 0 masks its token, whatever its
            vector and label hold; if all are 0 the result is 0.
        divergence: A family's name, such as "kl" or "gamma", or a `Family`. The default is kl.
        power: As in `exact_loss`.

    Returns:
        A scalar.
    """
    labels = _arguments.word_ids("labels", labels)
    tokens = jnp.shape(hidden)[:-1]
    _arguments.require_shape("labels", labels, tokens, "one for each vector of hidden")
    loss = functools.partial(exact_loss, divergence=divergence, power=power)
    return blockwise_mean(loss, hidden, table, labels, bias=bias, weights=weights)
