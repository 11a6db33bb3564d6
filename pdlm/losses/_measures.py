"""The formulas of the divergences between two positive measures, a and b.

They take log a and log b in one shape, with `RULED_OUT` for 0, and sum over the last axis.
Those that take a share are divergences only if both measures sum to 1.
"""

import math

import jax.numpy as jnp
from jax import Array

from pdlm.losses._math import RULED_OUT, expm1_over, exponential_mean, logsumexp, polynomial

# Below this radius the closed form loses digits, and a series of so many terms is exact in float64.
_SERIES_RADIUS = 0.25
_SERIES_TERMS = 11


def _is_zero(log_x: Array) -> Array:
    return log_x <= RULED_OUT


def _misses_mass(log_a: Array, log_b: Array) -> Array:
    """Returns whether b is 0 anywhere that a is not."""
    return jnp.any(_is_zero(log_b) & ~_is_zero(log_a), -1)


def _infinite_if(is_infinite: Array, value: Array) -> Array:
    return value + jnp.where(is_infinite, jnp.inf, 0)  # A NaN stays one.


def relative_entropy(log_a: Array, log_b: Array) -> Array:
    """Returns Σ a log(a/b), which is `kl` if both measures sum to 1."""
    is_missed = _is_zero(log_b) & ~_is_zero(log_a)
    return jnp.where(is_missed, jnp.inf, jnp.exp(log_a) * (log_a - log_b)).sum(-1)


def kl(log_a: Array, log_b: Array, power: Array) -> Array:
    del power
    return relative_entropy(log_a, log_b) + jnp.sum(jnp.exp(log_b) - jnp.exp(log_a), -1)


def reverse_kl(log_a: Array, log_b: Array, power: Array) -> Array:
    del power
    return relative_entropy(log_b, log_a)


def _mixture(log_a: Array, log_b: Array, share: Array) -> Array:
    """Returns the log of `share` times a, plus the rest times b."""
    return jnp.logaddexp(jnp.log(share) + log_a, jnp.log1p(-share) + log_b)


def jsd(log_a: Array, log_b: Array, share: Array) -> Array:
    log_m = _mixture(log_a, log_b, share)
    return share * relative_entropy(log_a, log_m) + (1 - share) * relative_entropy(log_b, log_m)


def skew_kl(log_a: Array, log_b: Array, share: Array) -> Array:
    return relative_entropy(log_a, _mixture(log_a, log_b, share))


def skew_reverse_kl(log_a: Array, log_b: Array, share: Array) -> Array:
    return skew_kl(log_b, log_a, share)


def alpha(log_a: Array, log_b: Array, power: Array) -> Array:
    return alpha_beta(log_a, log_b, power, 1 - power)


def beta(log_a: Array, log_b: Array, power: Array) -> Array:
    return alpha_beta(log_a, log_b, jnp.ones_like(power), power - 1)


def gamma(log_a: Array, log_b: Array, power: Array) -> Array:
    log_p = log_a - logsumexp(log_a)[..., None]
    log_q = log_b - logsumexp(log_b)[..., None]
    masses = (exponential_mean(log_p, log_p, power - 1) + logsumexp(power * log_q)) / power
    value = masses - exponential_mean(log_q, log_p, power - 1)
    are_disjoint = jnp.all(_is_zero(log_a) | _is_zero(log_b), -1)
    value = _infinite_if(are_disjoint | ((power <= 1) & _misses_mass(log_a, log_b)), value)
    return jnp.where(jnp.all(_is_zero(log_a) & _is_zero(log_b), -1), 0, value)


def alpha_beta(log_a: Array, log_b: Array, alpha: Array, beta: Array) -> Array:
    no_a = _is_zero(log_a)
    no_b = _is_zero(log_b)
    # Where one measure is 0, the term is a power of the other. So each stands in for the other.
    x = jnp.where(no_a, jnp.where(no_b, 0, log_b), log_a)
    y = jnp.where(no_b, x, log_b)
    total = alpha + beta

    def factor_without(own: Array) -> tuple[Array, Array]:
        """Returns the term's factor where the measure of this power is 0, and if it is infinite."""
        is_finite = (own > 0) & (total > 0)
        return 1 / jnp.where(is_finite, own * total, 1), ~is_finite

    without_a, needs_a = factor_without(alpha)
    without_b, needs_b = factor_without(beta)
    log_scale, factor = _alpha_beta_term(x, y, alpha, total)
    factor = jnp.where(no_a, jnp.where(no_b, 0, without_a), jnp.where(no_b, without_b, factor))
    is_infinite = (needs_a & _misses_mass(log_b, log_a)) | (needs_b & _misses_mass(log_a, log_b))
    return _infinite_if(is_infinite, jnp.sum(jnp.exp(log_scale) * factor, -1))


def _alpha_beta_term(x: Array, y: Array, alpha: Array, total: Array) -> tuple[Array, Array]:
    """Returns s and f such that exp(s) f is the term of one outcome, where a = eˣ and b = eʸ.

    The term is the second divided difference of c ↦ aᶜ b^(α+β-c), at c = 0, α and α+β. That form
    is smooth through all the limits, which are where two of those points meet.
    """
    low, middle, high = jnp.sort(jnp.stack([jnp.zeros_like(alpha), alpha, total]))
    ratio = x - y
    is_near = jnp.abs(ratio) * (high - low) < _SERIES_RADIUS

    coefficients = []
    power_sum = jnp.zeros_like(alpha)
    for n in range(_SERIES_TERMS):
        power_sum = power_sum * total + alpha**n
        coefficients.append(power_sum / float(math.factorial(n + 2)))
    small = jnp.where(is_near, ratio, 0)
    series = small**2 * polynomial(coefficients, small)

    # The largest of the three values is factored out, so that nothing overflows.
    rises = ratio > 0
    top = jnp.where(rises, high, low)
    fall = jnp.where(rises, -ratio, ratio)
    first_gap = jnp.where(rises, high - middle, middle - low)
    second_gap = jnp.where(rises, middle - low, high - middle)
    slopes = jnp.exp(first_gap * fall) * expm1_over(fall, second_gap) - expm1_over(fall, first_gap)
    closed = slopes / jnp.where(is_near, 1, high - low)

    top = jnp.where(is_near, 0, top)
    return top * x + (total - top) * y, jnp.where(is_near, series, closed)
