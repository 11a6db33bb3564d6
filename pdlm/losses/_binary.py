"""Estimators that classify each candidate as data or noise."""

import math

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid
from jax.typing import ArrayLike

from pdlm.losses._candidates import Candidates, candidates
from pdlm.losses._families import Family, checked_power, family_named, gamma
from pdlm.losses._math import RULED_OUT, exponential_mean, floored, logsumexp


def _binary_loss(c: Candidates, offset: Array | float, divergence: str, power: ArrayLike) -> Array:
    """D(e ‖ σ(r)) + D(1-e ‖ σ(-r)), for logits r = candidates - offset and e one-hot."""
    target = c.target - offset
    noise = c.noise - jnp.asarray(offset)[..., None]
    family, t = family_named(divergence), checked_power(power, target.dtype)
    if family is gamma:
        return c.finish(_gamma(target, noise, c.kept, t))
    # A masked sample is classified as noise with certainty, so it costs exactly 0.
    return c.finish(_classify(family, target, t) + _classify(family, -noise, t).sum(-1))


def _classify(family: Family, margin: Array, t: Array) -> Array:
    """The loss of one decision whose right outcome has the logit `margin`."""
    right, wrong = log_sigmoid(margin), log_sigmoid(-margin)
    return family(right, jnp.logaddexp(t * right, t * wrong), t)


def _gamma(target: Array, noise: Array, kept: Array, t: Array) -> Array:
    """Gamma is no sum over candidates: each of its two terms couples them all."""
    right = log_sigmoid(-noise)
    log_n = jnp.log(kept.sum(-1).astype(noise.dtype))
    data_mass = jnp.logaddexp(t * log_sigmoid(target), logsumexp(t * log_sigmoid(noise)))
    noise_mass = jnp.logaddexp(t * log_sigmoid(-target), logsumexp(t * floored(right, kept)))
    typical = exponential_mean(right, jnp.where(kept, -log_n[..., None], RULED_OUT), t - 1)
    return gamma(log_sigmoid(target), data_mass, t) + gamma(typical, noise_mass - log_n, t)


def nce_loss(
    target_logits: ArrayLike,
    noise_logits: ArrayLike,
    *,
    target_log_q: ArrayLike,
    noise_log_q: ArrayLike,
    divergence: str = "kl",
    power: ArrayLike = 1.0,
    noise_where: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Noise-contrastive estimation: tell data from noise by the logit s - log(k q).

    The normaliser Z is fixed at 1, so the scores themselves must become
    log-probabilities. To learn Z, subtract log Z from all scores first. Gamma at power
    1 is not the kl objective here, nor in the other two binary losses.

    Arguments, result and calibration are those of `sampled_softmax_loss`; gamma's
    calibration is approximate. Labeau and Cohen 2019, section 4.2.

    >>> log_q = jnp.log(1 / 4)
    >>> print(f"{nce_loss(0.0, jnp.zeros(2), target_log_q=log_q, noise_log_q=log_q):.4f}")
    2.6027
    """
    z = candidates(target_logits, noise_logits, target_log_q, noise_log_q, noise_where, where)
    return _binary_loss(z, math.log(z.noise.shape[-1]), divergence, power)


def blackout_loss(
    target_logits: ArrayLike,
    noise_logits: ArrayLike,
    *,
    target_log_q: ArrayLike,
    noise_log_q: ArrayLike,
    divergence: str = "kl",
    power: ArrayLike = 1.0,
    noise_where: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """NCE with Z estimated from the samples: the logit is z - logsumexp(z₁ … z_k).

    Here z = s - log q. This is what the tables of Labeau and Cohen 2019 call "NCE";
    it is not the formula of Ji et al. 2015, whose name it carries.

    Arguments, result and calibration are those of `sampled_softmax_loss`; the
    calibration is approximate.
    """
    z = candidates(
        target_logits, noise_logits, target_log_q, noise_log_q, noise_where, where,
        normalized_by_noise=True,
    )  # fmt: skip
    return _binary_loss(z, logsumexp(z.noise), divergence, power)


def negative_sampling_loss(
    target_logits: ArrayLike,
    noise_logits: ArrayLike,
    *,
    divergence: str = "kl",
    power: ArrayLike = 1.0,
    noise_where: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Word2vec's objective: tell data from noise by the score alone.

    It is right for word vectors. It does not estimate a language model: with kl the
    best score is log(p / (k q)), not log p.

    Arguments and result are those of `sampled_softmax_loss`, less both `log_q`.

    >>> print(f"{negative_sampling_loss(0.0, jnp.zeros(2)):.4f}")
    2.0794
    """
    s = candidates(target_logits, noise_logits, 0.0, 0.0, noise_where, where)
    return _binary_loss(s, 0.0, divergence, power)
