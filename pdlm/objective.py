"""A divergence, an estimator and a noise distribution, as a loss of hidden vectors."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pdlm import losses
from pdlm import noise as noises
from pdlm.config import LossConfig
from pdlm.noise import Noise
from pdlm.parallel import Keys
from pdlm.products import product

# Gathering a value costs about as much as this many columns of a matrix product.
_GATHER_COST = 4


class Candidates(NamedTuple):
    """The table rows that a batch is scored against. Only `targets` is set for `exact`."""

    targets: Array  # [batch, ...]
    samples: Any = None  # [k], or [batch, ..., k]
    target_log_q: Any = None
    noise_log_q: Any = None
    kept: Any = None

    def compact(self) -> tuple[Array, "Candidates"]:
        """The rows read, and these candidates as they index a table of just those rows."""
        rows = jnp.concatenate([self.targets.ravel(), self.samples.ravel()])
        targets, samples = jnp.split(jnp.arange(len(rows)), [self.targets.size])
        return rows, self._replace(
            targets=targets.reshape(self.targets.shape), samples=samples.reshape(self.samples.shape)
        )


@dataclasses.dataclass(frozen=True)
class Objective:
    """What is static in an objective. The power and the noise tables are traced."""

    divergence: str
    estimator: str
    samples: int
    per_token: bool
    mask_hits: bool
    dtype: str

    @classmethod
    def from_config(cls, loss: LossConfig, dtype: str) -> "Objective":
        return cls(
            loss.divergence,
            loss.estimator,
            loss.samples,
            per_token=loss.per_token or loss.noise == "bigram",
            mask_hits=loss.mask_hits or loss.estimator == "importance",
            dtype=dtype,
        )

    def draw(self, noise: Noise, keys: Keys, targets: Array, previous: Array) -> Candidates:
        """The samples for a batch of targets, and the words before them."""
        if self.estimator == "exact":
            return Candidates(targets)
        if self.per_token:
            shape = (*targets.shape[1:], self.samples)
            samples = jax.vmap(noise.sample, (0, None, 0))(
                keys.sequences, shape, previous[..., None]
            )
        else:
            samples = noise.sample(keys.shared, (self.samples,))
        return Candidates(
            targets,
            samples,
            target_log_q=noise.log_prob(targets, previous),
            noise_log_q=noise.log_prob(samples, previous[..., None]),
            kept=samples != targets[..., None] if self.mask_hits else None,
        )

    def loss(
        self,
        hidden: Array,
        table: Array,
        bias: Array,
        candidates: Candidates,
        weights: Array,
        power: Array,
    ) -> tuple[Array, Array]:
        """The weighted sum of the tokens' losses, and the sum of their weights."""
        hidden, count = hidden.astype(self.dtype), weights.sum()
        family: dict[str, Any] = {"divergence": self.divergence, "power": power}
        if self.estimator == "exact":
            mean = losses.fused_loss(
                hidden, table, candidates.targets, bias=bias, weights=weights, **family
            )
            return mean * count, count

        targets, samples = candidates.targets, candidates.samples
        target_logits = jnp.sum(hidden.astype(table.dtype) * table[targets], -1) + bias[targets]
        noise_logits = _sample_scores(hidden, table, samples) + bias[samples]
        options = family | {"noise_where": candidates.kept, "where": weights != 0}
        if self.estimator != "negative_sampling":
            options["noise_log_q"] = candidates.noise_log_q
            if self.estimator != "importance":
                options["target_log_q"] = candidates.target_log_q
        each = getattr(losses, f"{self.estimator}_loss")(target_logits, noise_logits, **options)
        return jnp.sum(each * weights), count

    def calibrate(self, logits: Array, noise: Noise, previous: Array, power: Array) -> Array:
        """The logits of the calibrated distribution, after the words `previous`."""
        log_q = noise.log_probs(previous)
        return losses.calibrate_logits(
            logits, divergence=self.divergence, power=power, estimator=self.estimator, log_q=log_q
        )

    def exact_loss(self, logits: Array, targets: Array, power: Array) -> Array:
        """Each token's loss over the full vocabulary, whatever the estimator."""
        if self.divergence == "kl":
            return losses.kl_loss(logits, targets)
        return getattr(losses, f"{self.divergence}_loss")(logits, targets, power=power)


def scores(hidden: Array, rows: Array) -> Array:
    """`hidden @ rows.T` in the precision of `hidden`."""
    flat = product(hidden.dtype, hidden.reshape(-1, hidden.shape[-1]), rows, (1, 1))
    return flat.reshape(*hidden.shape[:-1], len(rows))


def _sample_scores(hidden: Array, table: Array, samples: Array) -> Array:
    if samples.ndim == 1:
        return scores(hidden, table[samples])
    if len(table) * _GATHER_COST < samples.shape[-1] * table.shape[1]:
        return jnp.take_along_axis(scores(hidden, table), samples, -1)
    rows = table[samples].astype(hidden.dtype)
    return jnp.einsum("...d,...kd->...k", hidden, rows, preferred_element_type=table.dtype)


def build_noise(loss: LossConfig, counts: np.ndarray, tokens: np.ndarray) -> Noise:
    """The configured noise, from the training text and its words' counts."""
    if loss.noise == "uniform":
        return noises.uniform(len(counts))
    if loss.noise == "log_uniform":
        return noises.log_uniform(len(counts))
    unigram = noises.unigram(counts, distortion=loss.distortion)
    return (
        noises.bigram(tokens, unigram)
        if loss.noise == "bigram" and loss.estimator != "exact"
        else unigram
    )


def restore_noise(arrays: dict[str, Any]) -> Noise:
    """The noise whose tables a checkpoint holds, by field name."""
    bigrams = noises._Bigrams(**arrays["bigrams"]) if "bigrams" in arrays else None
    return Noise(arrays["log_q"], arrays["threshold"], arrays["alias"], bigrams)


def describe(loss: LossConfig) -> str:
    """The objective in a few words."""
    family = "kl" if loss.divergence == "kl" else f"{loss.divergence} {loss.power:g}"
    sampled = "" if loss.estimator == "exact" else f", {loss.samples} {loss.noise} samples"
    return f"{family}, {loss.estimator}{sampled}"
