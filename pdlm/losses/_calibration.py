"""Reading a model that was trained with a power divergence."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdlm.losses._families import ESTIMATORS, checked_power, family_named
from pdlm.losses._math import finite_log_q, floored, log1p_over, widen


def calibrate_logits(
    logits: ArrayLike,
    *,
    divergence: str,
    power: ArrayLike,
    estimator: str = "exact",
    log_q: ArrayLike | None = None,
) -> Array:
    """Logits whose softmax estimates the data distribution.

    Alpha and gamma learn a distorted distribution, and this undoes the distortion:
    t s after `exact` or `importance`, and t s + (1-t) log q after `sampled_softmax`,
    `self_normalized`, `nce` or `blackout`. That is approximate for `blackout`, and for
    gamma with `nce`. The logits come back unchanged for kl and beta, which need no
    calibration, and for `negative_sampling`, which learns no language model.

    >>> calibrate_logits(jnp.array([2.0, 0.0]), divergence="gamma", power=1.5).tolist()
    [3.0, 0.0]

    Args:
        logits: The trained model's scores, `[..., vocabulary]`.
        divergence: The family that it was trained with.
        power: The power that it was trained with.
        estimator: The estimator that it was trained with.
        log_q: The training noise's log-probabilities; broadcasts against `logits`.

    Returns:
        Unnormalised logits, `[..., vocabulary]`.
    """
    family_named(divergence)
    if estimator not in ESTIMATORS:
        raise ValueError(f"unknown estimator {estimator!r}: use one of {', '.join(ESTIMATORS)}")
    logits = widen(logits)
    t = checked_power(power, logits.dtype)
    if divergence in ("kl", "beta") or estimator == "negative_sampling":
        return logits
    scaled = jnp.where(jnp.isneginf(logits), -jnp.inf, t * floored(logits))
    if estimator in ("exact", "importance"):
        return scaled
    if log_q is None:
        raise ValueError(f"calibrating {divergence} with {estimator} needs the noise: pass log_q")
    return scaled + (1 - t) * finite_log_q(log_q, logits)


def counterpart_perplexity(mean_loss: ArrayLike, *, divergence: str, power: ArrayLike) -> Array:
    """The size of the uniform distribution whose exact loss is `mean_loss`.

    For kl this is the perplexity, and for gamma the calibrated perplexity. Values of
    different objectives are not comparable. Labeau and Cohen 2019 report it in Table 4
    without a formula; this one is inferred, and fits that table.

    >>> loss = (100**0.5 - 1) / (1.5 * 0.5)  # alpha 1.5, uniform over 100 words
    >>> print(f"{counterpart_perplexity(loss, divergence='alpha', power=1.5):.1f}")
    100.0

    Args:
        mean_loss: The mean of the family's exact loss, never of a sampled one.
        divergence: "kl", "alpha", "beta" or "gamma".
        power: t > 0.

    Returns:
        The counterpart; infinity for a loss that no uniform distribution is bad enough
        to reach, as a bounded family can have.
    """
    family_named(divergence)
    loss = widen(mean_loss)
    t = checked_power(power, loss.dtype)
    if divergence == "kl":
        return jnp.exp(loss)
    if divergence == "gamma":
        return jnp.exp(t * loss)
    a = t - 1 if divergence == "alpha" else 1 - t
    return jnp.where(a * t * loss <= -1, jnp.inf, jnp.exp(log1p_over(t * loss, a)))
