"""The four families, each written once.

A family is a function of `log_prob`, the target's log-probability, and `log_mass`,
the log of the sum of all probabilities raised to the power. Estimators differ only
in how they get those two numbers.
"""

import math
from collections.abc import Callable

import chex
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from pdlm.losses._math import expm1_over

Family = Callable[[Array, Array, Array], Array]


def kl(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """The negative log-likelihood."""
    del log_mass, power
    return -log_prob


def alpha(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Alpha-divergence from a one-hot target."""
    del log_mass
    return -expm1_over(log_prob, 1 - power) / power


def beta(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Beta-divergence from a one-hot target."""
    return -expm1_over(log_prob, power - 1) + jnp.expm1(log_mass) / power


def gamma(log_prob: Array, log_mass: Array, power: Array) -> Array:
    """Gamma-divergence from a one-hot target."""
    return log_mass / power - log_prob


_FAMILIES: dict[str, Family] = {"kl": kl, "alpha": alpha, "beta": beta, "gamma": gamma}

DIVERGENCES = tuple(_FAMILIES)
ESTIMATORS = (
    "exact",
    "sampled_softmax",
    "self_normalized",
    "importance",
    "nce",
    "blackout",
    "negative_sampling",
)


def family_named(divergence: str) -> Family:
    """The family of that name, or a `ValueError`."""
    if divergence not in DIVERGENCES:
        raise ValueError(f"unknown divergence {divergence!r}: use one of {', '.join(DIVERGENCES)}")
    return _FAMILIES[divergence]


def checked_power(power: ArrayLike, dtype: DTypeLike) -> Array:
    """The power as a scalar array. A `ValueError` if it is on the host and out of range."""
    t = jnp.asarray(power, dtype)
    chex.assert_rank(t, 0, custom_message="power is one number: use jax.vmap for several")
    if not isinstance(power, jax.Array) and not 0 < power < math.inf:  # type: ignore[operator]
        raise ValueError(f"power must be a finite number above 0, not {power}")
    return t


def softmax_shaped(
    divergence: str, power: ArrayLike, target: Array, log_sum: Callable[[Array | float], Array]
) -> Array:
    """A family's loss from the target's score and `log_sum(u)` = log Σ exp(u · scores)."""
    family, t = family_named(divergence), checked_power(power, target.dtype)
    if family is gamma:
        # Gamma ignores scale, so the normaliser would cancel: skip its exponentials.
        return gamma(target, log_sum(t), t)
    log_z = log_sum(1.0)
    return family(target - log_z, log_sum(t) - t * log_z, t)
