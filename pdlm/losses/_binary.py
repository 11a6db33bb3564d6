"""Estimators that classify each candidate as data or noise."""

import math

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid
from jax.typing import ArrayLike

from pdlm.losses._candidates import Candidates, candidates
from pdlm.losses._family import Family, as_family, checked_power, one_loss_a_token
from pdlm.losses._math import logsumexp


def _binary_loss(
    c: Candidates, offset: Array | float, divergence: str | Family | None, power: ArrayLike | None
) -> Array:
    """Returns D(e ‖ σ(r)) + D(1-e ‖ σ(-r)), for logits r = candidates - offset and e one-hot."""
    target = c.target - offset
    noise = c.noise - jnp.asarray(offset)[..., None]
    family = as_family(divergence, power)
    t = checked_power(family, power, target.dtype)
    if family.binary_loss:
        loss = family.binary_loss(target, noise, c.kept, t)
        return c.finish(one_loss_a_token(family, loss, target.shape))
    of_target = _classify(family, target, t)
    if family.guarded:
        of_samples = jnp.where(c.kept, _classify(family, jnp.where(c.kept, -noise, 0), t), 0)
    else:
        # A masked sample is classified as noise with certainty, so it costs exactly 0.
        of_samples = _classify(family, -noise, t)
    return c.finish(of_target + of_samples.sum(-1))


def _classify(family: Family, margin: Array, t: Array) -> Array:
    """Returns the loss of one decision whose right outcome has the logit `margin`."""
    right, wrong = log_sigmoid(margin), log_sigmoid(-margin)
    return family(right, jnp.logaddexp(t * right, t * wrong), t)


def nce_loss(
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
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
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
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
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
