"""Estimators that put a sum over samples in place of the sum over the vocabulary."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdlm.losses._candidates import candidates
from pdlm.losses._family import Family, softmax_shaped
from pdlm.losses._math import finite_log_q, logsumexp


def sampled_softmax_loss(
    target_logits: ArrayLike,
    noise_logits: ArrayLike,
    *,
    target_log_q: ArrayLike,
    noise_log_q: ArrayLike,
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
    noise_where: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """A divergence on the softmax of s - log q over the target and k samples.

    The paper's "approximated softmax" (section 4.1), also called ranking NCE. It is
    the estimator to try first. With alpha or gamma, read the trained model through
    `calibrate_logits`, which then needs log q.

    Samples with replacement that equal the target belong in the sum. `importance_loss` is the
    estimator that leaves them out.

    >>> log_q = jnp.log(1 / 4)
    >>> loss = sampled_softmax_loss(0.0, jnp.zeros(2), target_log_q=log_q, noise_log_q=log_q)
    >>> print(f"{loss:.4f}")
    1.0986

    Args:
        target_logits: The targets' scores, `[...]`.
        noise_logits: The samples' scores, `[..., k]`.
        target_log_q: The targets' log-probabilities under the noise, `[...]`.
        noise_log_q: The samples' log-probabilities; broadcasts against `noise_logits`.
        divergence: A family's name, such as "kl" or "gamma", or a `Family`. The default is kl.
        power: As in `exact_loss`.
        noise_where: Which samples count; broadcasts against `noise_logits`. A token
            with no sample left has loss 0 and gradient 0.
        where: Which tokens count, `[...]`. The others have loss 0 and gradient 0.

    Returns:
        The loss of each token, `[...]`. It is no log-perplexity.
    """
    z = candidates(target_logits, noise_logits, target_log_q, noise_log_q, noise_where, where)
    top = jax.lax.stop_gradient(jnp.maximum(z.target, z.noise.max(-1)))
    target, noise = z.target - top, z.noise - top[..., None]

    def log_sum(u: Array | float) -> Array:
        return jnp.log(jnp.exp(u * target) + jnp.exp(u * noise).sum(-1))

    return z.finish(softmax_shaped(divergence, power, target, log_sum))


def self_normalized_loss(
    target_logits: ArrayLike,
    noise_logits: ArrayLike,
    *,
    target_log_q: ArrayLike,
    noise_log_q: ArrayLike,
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
    noise_where: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Self-normalised importance sampling: the target is left out of the denominator.

    This is the form in the paper's Table 6. The target's "probability" can exceed 1,
    so the loss can be negative and, with few samples, fall without bound.

    Arguments, result and calibration are those of `sampled_softmax_loss`.
    """
    z = candidates(
        target_logits, noise_logits, target_log_q, noise_log_q, noise_where, where,
        normalized_by_noise=True,
    )  # fmt: skip
    top = jax.lax.stop_gradient(z.noise.max(-1))
    noise = z.noise - top[..., None]
    return z.finish(
        softmax_shaped(
            divergence, power, z.target - top, lambda u: jnp.log(jnp.exp(u * noise).sum(-1))
        )
    )


def importance_loss(
    target_logits: ArrayLike,
    noise_logits: ArrayLike,
    *,
    noise_log_q: ArrayLike,
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
    noise_where: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The exact loss with Σ exp(u s) estimated by exp(u s₀) + (1/k) Σᵢ exp(u sᵢ) / qᵢ.

    Both sums that a family needs are unbiased, so this tends to the exact loss as k
    grows, at any power; `sampled_softmax_loss` does so only at power 1. It is
    calibrated as the exact loss is.

    The target is counted exactly, so mask the samples that equal it:
    `noise_where=samples != labels[..., None]`.

    Arguments and result are those of `sampled_softmax_loss`, less `target_log_q`.
    """
    s = candidates(target_logits, noise_logits, 0.0, 0.0, noise_where, where)
    log_kq = finite_log_q(noise_log_q, s.noise) + math.log(s.noise.shape[-1])
    log_kq = jnp.where(s.kept & s.live[..., None], log_kq, 0)
    top = jax.lax.stop_gradient(jnp.maximum(s.target, s.noise.max(-1)))
    target, noise = s.target - top, s.noise - top[..., None]

    def log_sum(u: Array | float) -> Array:
        return jnp.logaddexp(u * target, logsumexp(u * noise - log_kq))

    return s.finish(softmax_shaped(divergence, power, target, log_sum))
