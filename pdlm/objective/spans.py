"""Array shapes for a hidden vector that predicts a span of consecutive targets, as in skip-gram.

Neighbouring spans overlap, so each target's row is read once, not once for each span. Samples
are drawn once for each hidden vector, and neighbours pool them: with one set for all of a span's
targets, their gradients' noise would add up.
"""

import jax.numpy as jnp
from jax import Array


def runs(x: Array, time: int) -> list[Array]:
    """Returns every run of `time` consecutive entries on the second axis, the earliest first."""
    return [x[:, start : start + time] for start in range(x.shape[1] - time + 1)]


def band(matrix: Array) -> Array:
    """Returns the band of a matrix: `span` entries of row t, from its column t on.

    It takes `[batch, time, time + span - 1]`, and gives `[batch, time, span]`.
    """
    batch, time, length = matrix.shape
    skewed = jnp.pad(matrix.reshape(batch, -1), [(0, 0), (0, time)]).reshape(batch, time, -1)
    return skewed[..., : length - time + 1]


def pooled(x: Array, pool: int) -> Array:
    """Gives each position of `[batch, time, k]` all its pool's sets: `[batch, time, pool, k]`."""
    return jnp.repeat(x.reshape(len(x), -1, pool, x.shape[-1]), pool, 1)


def pooled_scores(hidden: Array, rows: Array, pool: int) -> Array:
    """Returns the scores of `pooled` samples, from their rows `[batch, time, k, features]`."""
    batch, time, k, features = rows.shape
    pools = hidden.reshape(-1, pool, features), rows.reshape(-1, pool * k, features)
    scores = jnp.einsum("npd,nkd->npk", *pools, preferred_element_type=jnp.float32)
    return scores.reshape(batch, time, pool, k)


def dealt(sets: Array, span: int) -> Array:
    """Deals a pool's sets out to a span's targets in turn, which gives `[batch, time, span, k]`."""
    return jnp.tile(sets, (1, 1, -(-span // sets.shape[2]), 1))[:, :, :span]


def weights_of_sets(weights: Array, pool: int) -> Array:
    """Returns the weight of all the targets that each set was dealt to, `[batch, time, pool]`."""
    return jnp.stack([weights[..., index::pool].sum(-1) for index in range(pool)], -1)
