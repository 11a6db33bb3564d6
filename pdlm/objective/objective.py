"""A divergence, an estimator and a noise distribution, as a loss of hidden vectors."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pdlm import losses
from pdlm.config import LossConfig
from pdlm.losses import Estimator, Family
from pdlm.models import Keys, matmul
from pdlm.noise import Noise, NoiseKind
from pdlm.objective import row_loops, spans
from pdlm.objective.context import Context

# Gathering a value costs about as much as this many columns of a matrix product.
_GATHER_COST = 4
# A logit whose decision costs nothing, at any power.
_CERTAIN = 1e9
_POOL = 4  # hidden vectors with spans that pool their samples; it must divide their number


class Candidates(NamedTuple):
    """The table rows that a batch is scored against. Only `targets` is set for `exact`.

    Where a hidden vector predicts a span of targets, `target_log_q`, `noise_log_q` and `kept`
    have an axis for the span, and the others do not.
    """

    targets: Array  # [batch, ...]
    samples: Array | None = None  # [k], or [batch, ..., k]
    target_log_q: Array | None = None
    noise_log_q: Array | None = None
    kept: Array | None = None  # false where a sample is its own target, if such hits are masked

    def rows_of(self, table: Array) -> "Rows":
        return Rows(table[self.targets], table[self.samples])


class Rows(NamedTuple):
    """The rows of a table that the candidates read. A loss takes them in the table's place."""

    targets: Array
    samples: Array


def side_by_side(targets: Array, samples: Array | None) -> Array:
    """Returns what belongs to each token's target, and then to its own samples: `[..., 1 + k]`."""
    assert samples is not None
    return jnp.concatenate([targets[..., None], samples], -1)


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is static in an objective. The power and the noise tables are traced."""

    family: Family
    estimator: Estimator
    samples: int
    per_token: bool
    mask_hits: bool
    dtype: str
    pool: int = 1
    label_smoothing: float = 0.0

    @classmethod
    def from_config(cls, loss: LossConfig, dtype: str) -> "Objective":
        estimator, noise = Estimator.named(loss.estimator), NoiseKind.named(loss.noise)
        must_mask = losses.must_mask_hits(estimator, are_distinct=not loss.replacement)
        return cls(
            Family.named(loss.divergence),
            estimator,
            loss.samples,
            per_token=loss.per_token or noise.uses_previous,
            mask_hits=loss.mask_hits or must_mask,
            dtype=dtype,
            # Positions cannot pool their samples if each has another distribution.
            pool=_POOL if loss.per_token and not noise.uses_previous else 1,
            label_smoothing=loss.label_smoothing,
        )

    def exact(self) -> "Objective":
        """Returns the same family with the exact estimator."""
        return dataclasses.replace(self, estimator=losses.EXACT)

    def draw(self, noise: Noise, keys: Keys, targets: Array, context: Context) -> Candidates:
        """Draws the samples for a batch."""
        if not self.estimator.samples:
            return Candidates(targets)
        positions = context.previous.shape
        if self.per_token:
            shape = (*positions[1:], self.samples)
            samples = jax.vmap(noise.sample, (0, None, 0, 0))(
                keys.sequences, shape, *context.with_last_axis()
            )
        else:
            samples = noise.sample(keys.shared, (noise.distinct_samples or self.samples,))
        each, against = targets, samples
        if targets.shape != positions:
            each = jnp.stack(spans.runs(targets, positions[1]), -1)
            context = context.with_last_axis()
            if self.per_token:
                against = spans.dealt(spans.pooled(samples, self.pool), each.shape[-1])
        return Candidates(
            targets,
            samples,
            target_log_q=noise.log_prob(each, *context),
            noise_log_q=noise.log_prob(against, *context.with_last_axis()),
            kept=against != each[..., None] if self.mask_hits else None,
        )

    def can_read_in_place(self, hidden: Array, weights: Array) -> bool:
        """Returns whether each token has a few rows of its own, as `loss_in_place` needs."""
        has_span = weights.ndim == hidden.ndim
        are_few = self.samples <= row_loops.MOST_ROWS
        return self.per_token and are_few and not has_span and self.dtype == "float32"

    def loss_in_place(
        self,
        hidden: Array,
        table: Array,
        biases: Array,
        candidates: Candidates,
        weights: Array,
        power: Array,
        log_normalizer: Array,
    ) -> tuple[Array, Array]:
        """Returns what `loss` does, and copies no rows. `biases` are `side_by_side`."""
        ids = side_by_side(candidates.targets, candidates.samples)
        both = row_loops.scores(hidden, table, ids) + biases - log_normalizer[..., None]
        target, noise = both[..., 0], both[..., 1:]
        if not self._is_separable:
            return self._sampled(target, noise, candidates, weights, power), weights.sum()
        of_targets, of_noise = self._terms(target, weights, noise, weights, power)
        # XLA would share one long sum among threads, and the step would leave its core's cache.
        return sum(jnp.split(of_noise, self.samples), of_targets).sum(), weights.sum()

    def loss(
        self,
        hidden: Array,
        table: Array | Rows,
        bias: Array | Rows,
        candidates: Candidates,
        weights: Array,
        power: Array,
        log_normalizer: Array | float = 0.0,
    ) -> tuple[Array, Array]:
        """Returns the weighted sum of the tokens' losses, and the sum of their weights."""
        hidden, count = hidden.astype(self.dtype), weights.sum()
        has_span = weights.ndim == hidden.ndim
        if not self.estimator.samples:
            assert not isinstance(table, Rows) and not isinstance(bias, Rows)
            targets = candidates.targets
            if has_span:
                targets = jnp.stack(spans.runs(targets, hidden.shape[1]), -1)
                hidden = jnp.repeat(hidden[:, :, None], weights.shape[-1], 2)
            mean = losses.fused_loss(
                hidden,
                table,
                targets,
                bias=bias,
                weights=weights,
                divergence=self.family,
                power=power,
            )
            if not self.label_smoothing:
                return mean * count, count
            # The loss against all words alike is the target's, plus its lead over the mean score.
            lead = (
                jnp.sum(hidden * (table[targets] - table.mean(0)), -1) + bias[targets] - bias.mean()
            )
            return mean * count + self.label_smoothing * jnp.sum(lead * weights), count

        rows, biases = (x if isinstance(x, Rows) else candidates.rows_of(x) for x in (table, bias))
        if has_span:
            return self._over_spans(hidden, rows, biases, candidates, weights, power), count
        assert candidates.samples is not None
        log_z = jnp.asarray(log_normalizer)
        target = jnp.sum(hidden.astype(rows.targets.dtype) * rows.targets, -1) + biases.targets
        noise = _sample_scores(hidden, table, rows.samples, candidates.samples) + biases.samples
        target, noise = target - log_z, noise - log_z[..., None]
        return self._sampled(target, noise, candidates, weights, power), count

    def _sampled(
        self, target: Array, noise: Array, candidates: Candidates, weights: Array, power: Array
    ) -> Array:
        assert candidates.target_log_q is not None and candidates.noise_log_q is not None
        each = self.estimator(
            target,
            noise,
            target_log_q=candidates.target_log_q,
            noise_log_q=candidates.noise_log_q,
            divergence=self.family,
            power=power,
            noise_where=candidates.kept,
            where=weights != 0,
        )
        return jnp.sum(each * weights)

    @property
    def _is_separable(self) -> bool:
        """Whether the loss is a sum over candidates, to which a certain one adds nothing."""
        is_plain_sum = self.family.binary_loss is None and not self.family.guarded
        return self.estimator.is_separable and is_plain_sum and not self.mask_hits

    def _terms(
        self, target: Array, weights: Array, noise: Array, noise_weights: Array, power: Array
    ) -> tuple[Array, Array]:
        """Returns the weighted terms of a separable loss: the targets', and the samples'.

        A CPU does not vectorise along an axis of a few samples. So the terms are flat, and a
        barrier keeps XLA from fusing that axis back in.
        """

        def terms(target: Array, noise: Array, weights: Array) -> Array:
            return weights * self.estimator(
                target,
                noise[:, None],
                target_log_q=0.0,
                noise_log_q=0.0,
                divergence=self.family,
                power=power,
                where=weights != 0,
            )

        of_each = jnp.broadcast_to(noise_weights[..., None], noise.shape)
        flat = [x.ravel() for x in (target, weights, noise, of_each)]
        target, weights, noise, of_each = jax.lax.optimization_barrier(flat)
        never, surely = jnp.full_like(target, -_CERTAIN), jnp.full_like(noise, _CERTAIN)
        return terms(target, never, weights), terms(surely, noise, of_each)

    def _over_spans(
        self,
        hidden: Array,
        rows: Rows,
        biases: Rows,
        candidates: Candidates,
        weights: Array,
        power: Array,
    ) -> Array:
        targets, samples = (x.astype(hidden.dtype) for x in rows)
        every = jnp.einsum("btd,bld->btl", hidden, targets, preferred_element_type=jnp.float32)
        target = spans.band(every + biases.targets[:, None])
        if self.per_token:
            sets = spans.pooled_scores(hidden, samples, self.pool)
            sets += spans.pooled(biases.samples, self.pool)
        else:
            sets = (scores(hidden, samples) + biases.samples)[:, :, None]
        if not self._is_separable:
            noise = spans.dealt(sets, target.shape[-1])
            return self._sampled(target, noise, candidates, weights, power)
        # Each set's part of the sum is worked out just once.
        shares = spans.weights_of_sets(weights, self.pool)
        of_targets, of_noise = self._terms(target, weights, sets, shares, power)
        return of_targets.sum() + of_noise.sum()

    def calibrate(self, logits: Array, noise: Noise, context: Context, power: Array) -> Array:
        """Returns the logits of the calibrated distribution."""
        return self._calibrate(logits, noise.log_probs(*context), power)

    def shift_to_exact(self, noise: Noise, power: Array) -> Array:
        """Returns what to add to the logits, for `exact` to calibrate them as this objective did.

        Of a noise that depends on the words before, it can make up only for the unigram.
        """
        of_noise = self._calibrate(jnp.zeros_like(noise.log_q), noise.log_q, power)
        return of_noise / self.exact().calibration_factor(power)

    def uncalibrate(self, logits: Array, noise: Noise, power: Array) -> Array:
        """Returns the scores of all words that `calibrate` turns into these logits.

        Of a noise that depends on the words before, it can make up only for the unigram.
        """
        of_noise = self._calibrate(jnp.zeros_like(logits), noise.log_q, power)
        return (logits - of_noise) / self.calibration_factor(power)

    def calibration_factor(self, power: Array) -> Array:
        """Returns what `calibrate` multiplies the logits by."""
        return self._calibrate(jnp.ones(1), jnp.zeros(1), power)[0]

    def _calibrate(self, logits: Array, log_q: Array | None, power: Array) -> Array:
        return losses.calibrate_logits(
            logits, divergence=self.family, power=power, estimator=self.estimator, log_q=log_q
        )

    def exact_loss(self, logits: Array, targets: Array, power: Array) -> Array:
        """Returns each token's loss over the full vocabulary, whatever the estimator."""
        return losses.exact_loss(logits, targets, divergence=self.family, power=power)


def scores(hidden: Array, rows: Array) -> Array:
    """Returns `hidden @ rows.T` in the precision of `hidden`."""
    flat = matmul(hidden.dtype, hidden.reshape(-1, hidden.shape[-1]), rows, (1, 1))
    return flat.reshape(*hidden.shape[:-1], len(rows))


def _sample_scores(hidden: Array, table: Array | Rows, rows: Array, samples: Array) -> Array:
    """Returns the scores of `samples`, whose `rows` are computed only if they are used."""
    if samples.ndim == 1:
        return scores(hidden, rows)
    if not isinstance(table, Rows) and len(table) * _GATHER_COST < math.prod(rows.shape[-2:]):
        return jnp.take_along_axis(scores(hidden, table), samples, -1)
    narrow = rows.astype(hidden.dtype)
    return jnp.einsum("...d,...kd->...k", hidden, narrow, preferred_element_type=rows.dtype)
