"""Families that see more than a target's probability: all the logits, or a whole record."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdlm.errors import PluginError
from pdlm.losses import _arguments, _mesh
from pdlm.losses._families import (
    SOME_POWER,
    SOME_TOKENS,
    Family,
    as_family,
    check_power,
    check_token_losses,
    short_of_certain,
)
from pdlm.losses._math import rule_out

_ONLY_OF_FAMILY = ("counterpart", "ignores_scale", "binary_loss", "soft_loss")


@dataclasses.dataclass(frozen=True)
class _WiderFamily(Family):
    is_exact_only = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in _ONLY_OF_FAMILY:
            if getattr(self, name):
                raise PluginError(
                    f"{self.field}={self.name} is a {type(self).__name__}, which has no use for "
                    f"{name}. Drop that argument."
                )


@dataclasses.dataclass(frozen=True)
class LogitsFamily(_WiderFamily):
    """A family whose loss sees every word's logit: `loss(logits, labels, power)`.

    It gets a block of tokens, `[block, vocabulary]` and `[block]`, and returns `[block]`. Each
    token's loss must depend on its own row alone. A word that is ruled out has a logit of -1e30.

    >>> from pdlm import losses
    >>> def with_z_loss(logits, labels, power):
    ...     return losses.kl_loss(logits, labels) + power * jax.nn.logsumexp(logits, -1) ** 2
    >>> family = losses.LogitsFamily("z_loss", with_z_loss)
    >>> print(f"{losses.exact_loss(jnp.zeros(2), 0, divergence=family, power=0.1):.4f}")
    0.7412

    It works with `exact_loss`, `fused_loss` and `loss.estimator=exact`, and has no counterpart
    perplexity. `has_power`, `power_range`, `is_kl_at_one` and `calibration` are as in `Family`.
    """

    loss_arguments = ("logits", "labels", "power")

    def __call__(self, log_prob: Array, log_mass: Array, power: Array) -> Array:
        raise ValueError(
            f"divergence {self.name!r} needs all the logits, which samples do not give: use "
            "exact_loss or fused_loss"
        )

    def check_shape(self, words: int) -> None:
        logits = jax.ShapeDtypeStruct((*SOME_TOKENS.shape, words), jnp.float32)
        labels = jax.ShapeDtypeStruct(SOME_TOKENS.shape, jnp.int32)
        jax.eval_shape(self.of_logits, logits, labels, SOME_POWER)

    def of_logits(self, logits: Array, labels: Array, power: ArrayLike | None) -> Array:
        """Returns each token's loss, for tokens of any shape. A label that is no word gives NaN."""
        is_word = (labels >= 0) & (labels < logits.shape[-1])
        block = rule_out(logits).reshape(-1, logits.shape[-1])
        block_labels = jnp.where(is_word, labels, 0).ravel()
        loss = self.loss(block, block_labels, check_power(self, power, logits.dtype))
        loss = check_token_losses(self, loss, block_labels.shape)
        return jnp.where(is_word, loss.reshape(labels.shape), jnp.nan)


@dataclasses.dataclass(frozen=True)
class RecordFamily(_WiderFamily):
    """A family whose loss sees a whole record: `loss(log_prob, tokens, power)`.

    `log_prob` is the sum of the log-probabilities of a record's targets, and `tokens` is their
    number, as a float. It returns one loss a record, in that shape. Training divides their sum by
    the batch's number of targets, so `-log_prob` is kl.

    It works with `record_loss`, and with a transformer that trains on whole records. It has no
    counterpart perplexity. `has_power`, `power_range`, `is_kl_at_one`, `calibration` and `guarded`
    are as in `Family`.
    """

    loss_arguments = ("log_prob", "tokens", "power")
    is_per_record = True

    def __call__(self, log_prob: Array, log_mass: Array, power: Array) -> Array:
        raise ValueError(
            f"divergence {self.name!r} is a loss of whole records, and not of tokens: use "
            "record_loss"
        )

    def check_shape(self, words: int) -> None:
        jax.eval_shape(self.of_records, SOME_TOKENS, SOME_TOKENS, SOME_POWER)

    def of_records(self, log_prob: Array, tokens: Array, power: ArrayLike | None) -> Array:
        """Returns each record's loss. A record without tokens has loss 0 and gradient 0."""
        is_empty = tokens == 0
        # Any ordinary record will do in an empty one's place, to keep NaN from the gradient.
        log_prob = jnp.where(is_empty, -1, log_prob)
        tokens = jnp.where(is_empty, 1, tokens)
        if self.guarded:
            log_prob = short_of_certain(log_prob)
        loss = self.loss(log_prob, tokens, check_power(self, power, log_prob.dtype))
        return jnp.where(is_empty, 0, check_token_losses(self, loss, log_prob.shape, "record"))


def record_loss(
    log_probs: ArrayLike,
    *,
    divergence: str | RecordFamily,
    power: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Returns a `RecordFamily`'s loss of each record, from its tokens' log-probabilities.

    `blockwise_losses` gives those without holding the logits.

    >>> mean = RecordFamily("mean", lambda log_prob, tokens, power: -log_prob / tokens)
    >>> log_probs = jnp.array([-1.0, -2.0, -4.0])
    >>> record_loss(log_probs, divergence=mean, power=1, segment_ids=jnp.array([1, 1, 2])).tolist()
    [1.5, 0.0, 4.0]

    Args:
        log_probs: Each target's log-probability, `[..., time]`.
        divergence: A `RecordFamily`, or its registered name.
        power: As in `exact_loss`.
        segment_ids: Integers, `[..., time]`. Neighbours in a row with the same id are one record.
            By default each row is one.
        where: Which tokens count, `[..., time]`. The others have gradient 0, whatever they hold.

    Returns:
        `[..., time]`, with each record's loss in the place of its first token, and 0 elsewhere.
    """
    family = as_family(divergence, power)
    if not isinstance(family, RecordFamily):
        raise ValueError(f"divergence {family.name!r} is no RecordFamily: use exact_loss")
    log_probs = _arguments.scores("log_probs", log_probs)
    counts = _arguments.mask("where", where, log_probs.shape)
    if segment_ids is None:
        segment_ids = jnp.zeros_like(log_probs, int)
    ids = _arguments.word_ids("segment_ids", segment_ids)
    _arguments.require_shape("segment_ids", ids, log_probs.shape, "that of log_probs")

    rows = [*_mesh.spec_of(log_probs)[:-1], ()]
    log_prob = _mesh.auto_shard(_sum_records, rows, jnp.where(counts, log_probs, 0), ids)
    tokens = _mesh.auto_shard(_sum_records, rows, counts.astype(log_probs.dtype), ids)
    return family.of_records(log_prob, tokens, power)


@functools.partial(jnp.vectorize, signature="(time),(time)->(time)")
def _sum_records(values: Array, ids: Array) -> Array:
    """Returns the sum of each record's values, in the place of its first token."""
    is_first = ids != jnp.roll(ids, 1)
    firsts = jax.lax.cummax(jnp.where(is_first, jnp.arange(len(ids)), 0))
    return jax.ops.segment_sum(values, firsts, len(ids), indices_are_sorted=True)
