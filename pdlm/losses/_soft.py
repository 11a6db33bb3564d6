"""Divergences between two positive measures, for distillation and other soft targets."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdlm.losses._families import ALPHA, BETA, GAMMA, KL
from pdlm.losses._family import Family, checked_power
from pdlm.losses._math import RULED_OUT, expm1_over, exponential_mean, floored, logsumexp, widen


def _prepare(
    family: Family, log_a: ArrayLike, log_b: ArrayLike, power: ArrayLike
) -> tuple[Array, Array, Array]:
    log_a, log_b = jnp.broadcast_arrays(floored(widen(log_a)), floored(widen(log_b)))
    return log_a, log_b, checked_power(family, power, jnp.result_type(log_a, log_b))


def _infinite_if(fatal: Array, log_a: Array, log_b: Array, value: Array) -> Array:
    """Returns `value`, or infinity where b misses some of a's mass and that is `fatal`."""
    missed = jnp.any((log_b <= RULED_OUT) & (log_a > RULED_OUT), -1)
    return jnp.where(fatal & missed, jnp.inf, value)


def _difference(high: Array, low: Array, log_ratio: Array, t: Array) -> Array:
    """(exp(high) - exp(low)) / (t-1), given that high - low = (t-1) log_ratio."""
    # Factoring out the larger term keeps 0 * inf away where one of them underflows.
    rising = (t - 1) * log_ratio > 0
    sign = jnp.where(rising, -1, 1)
    return jnp.exp(jnp.where(rising, high, low)) * sign * expm1_over(sign * log_ratio, t - 1)


def kl_divergence(log_a: ArrayLike, log_b: ArrayLike) -> Array:
    """Generalised Kullback-Leibler divergence, Σ [a log(a/b) - a + b].

    >>> a, b = jnp.array([1.0, 0.0]), jnp.array([0.5, 0.5])
    >>> print(f"{kl_divergence(jnp.log(a), jnp.log(b)):.4f}")
    0.6931

    Args:
        log_a: The data's log-measure, `[..., n]`. It is not normalised, and may hold -inf.
        log_b: The model's log-measure, not normalised; broadcasts against `log_a`.

    Returns:
        The divergence over the last axis, `[...]`.
    """
    log_a, log_b, _ = _prepare(KL, log_a, log_b, 1.0)
    a, b = jnp.exp(log_a), jnp.exp(log_b)
    return _infinite_if(jnp.asarray(True), log_a, log_b, jnp.sum(a * (log_a - log_b) - a + b, -1))


def alpha_divergence(log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike) -> Array:
    """Alpha-divergence, Σ [a^t b^(1-t) - t a + (t-1) b] / (t (t-1)).

    Above 1, b must cover all of a's mass; below 1 it may settle on a's modes. Scaling
    both measures by c scales it by c. Arguments and result are those of
    `kl_divergence`, its limit at power t = 1. Labeau and Cohen 2019, Table 1.
    """
    log_a, log_b, t = _prepare(ALPHA, log_a, log_b, power)
    tilt = _difference(t * log_a + (1 - t) * log_b, log_a, log_a - log_b, t)
    value = jnp.sum(tilt - jnp.exp(log_a) + jnp.exp(log_b), -1) / t
    return _infinite_if(t >= 1, log_a, log_b, value)


def beta_divergence(log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike) -> Array:
    """Beta-divergence, Σ [a^t + (t-1) b^t - t a b^(t-1)] / (t (t-1)).

    Above 1 it discounts small masses; at 2 it is half the squared distance. Scaling
    both measures by c scales it by c^t. Arguments and result are those of
    `kl_divergence`, its limit at power t = 1. Labeau and Cohen 2019, Table 1.
    """
    log_a, log_b, t = _prepare(BETA, log_a, log_b, power)
    # Where a is 0 so is this term, however large b^(t-1) is.
    cross = jnp.where(log_a > RULED_OUT, log_a + (t - 1) * log_b, RULED_OUT)
    tilt = _difference(t * log_a, cross, log_a - log_b, t)
    value = jnp.sum(tilt - jnp.exp(cross) + jnp.exp(t * log_b), -1) / t
    return _infinite_if(t <= 1, log_a, log_b, value)


def gamma_divergence(log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike) -> Array:
    """Gamma-divergence, log Σ a^t / (t (t-1)) + log Σ b^t / t - log Σ a b^(t-1) / (t-1).

    It ignores the scale of either measure, so `log_b` may be raw logits. At power
    t = 1 it is the kl divergence of the two normalised measures. Arguments and result
    are those of `kl_divergence`. Labeau and Cohen 2019, Table 1.
    """
    log_a, log_b, t = _prepare(GAMMA, log_a, log_b, power)
    log_p = log_a - logsumexp(log_a)[..., None]
    log_q = log_b - logsumexp(log_b)[..., None]
    masses = (exponential_mean(log_p, log_p, t - 1) + logsumexp(t * log_q)) / t
    return _infinite_if(t <= 1, log_a, log_b, masses - exponential_mean(log_q, log_p, t - 1))
