"""Divergences between two positive measures, for distillation and other soft targets."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdlm import registry
from pdlm.losses import _arguments, _measures
from pdlm.losses._families import ALPHA, ALPHA_BETA, BETA, GAMMA, GCE, KL
from pdlm.losses._family import Family, checked_power, one_loss_a_token
from pdlm.losses._math import floored


def require_soft_loss(divergence: str | Family, power: ArrayLike | None) -> Family:
    """Returns the family that `divergence` means, or refuses it unless it takes soft targets."""

    def is_soft(family: Family) -> bool:
        return family.soft_loss is not None or family is ALPHA_BETA

    names = [name for name in registry.names(Family.field) if is_soft(Family.named(name))]
    if divergence not in names and not (isinstance(divergence, Family) and is_soft(divergence)):
        raise ValueError(
            f"divergence {getattr(divergence, 'name', divergence)!r} has no loss for soft targets: "
            f"use {', '.join(names)}, or a Family with a soft_loss"
        )
    family = Family.from_argument("divergence", divergence)
    if family is GCE and isinstance(power, int | float) and power <= 0:
        raise ValueError(f"gce has no loss for soft targets at power {power:g}: use one above 0")
    return family


def of_family(divergence: str | Family, power: ArrayLike, log_a: Array, log_b: Array) -> Array:
    """Returns a family's divergence between measures as `_measures` takes them."""
    family = require_soft_loss(divergence, power)
    assert family.soft_loss is not None
    loss = family.soft_loss(log_a, log_b, checked_power(family, power, log_a.dtype))
    return one_loss_a_token(family, loss, log_a.shape[:-1])


def _by_rows(
    formula: Callable[[Array, Array], Array],
    log_a: ArrayLike,
    log_b: ArrayLike,
    where: ArrayLike | None,
) -> Array:
    """Returns a formula of the two measures, and 0 for masked rows."""
    log_a, log_b = _arguments.scores("log_a", log_a), _arguments.scores("log_b", log_b)
    sizes = zip(log_a.shape[::-1], log_b.shape[::-1], strict=False)
    if any(of_a != of_b and 1 not in (of_a, of_b) for of_a, of_b in sizes):
        raise ValueError(f"log_a of {log_a.shape} does not broadcast with log_b of {log_b.shape}")
    dtype = jnp.result_type(log_a, log_b)
    log_a, log_b = jnp.broadcast_arrays(floored(log_a.astype(dtype)), floored(log_b.astype(dtype)))
    if where is None:
        return formula(log_a, log_b)
    counts = _arguments.mask("where", where, log_a.shape[:-1])
    log_a, log_b = (jnp.where(counts[..., None], x, 0) for x in (log_a, log_b))
    return jnp.where(counts, formula(log_a, log_b), 0)


def kl_divergence(log_a: ArrayLike, log_b: ArrayLike, *, where: ArrayLike | None = None) -> Array:
    """Generalised Kullback-Leibler divergence, Σ [a log(a/b) - a + b].

    An outcome at which both measures are 0 drops out. Where only one is 0, the result is the
    limit of the formula, which may be infinite. That holds for all five divergences.

    >>> a, b = jnp.array([1.0, 0.0]), jnp.array([0.5, 0.5])
    >>> print(f"{kl_divergence(jnp.log(a), jnp.log(b)):.4f}")
    0.6931

    Args:
        log_a: The data's log-measure, `[..., n]`. It is not normalised, and may hold -inf.
        log_b: The model's log-measure, likewise; broadcasts against `log_a`.
        where: Which rows count, `[...]`. The others give 0 and gradient 0, whatever they hold.

    Returns:
        The divergence over the last axis, `[...]`.
    """
    return _by_rows(functools.partial(of_family, KL, 1.0), log_a, log_b, where)


def alpha_divergence(
    log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """Alpha-divergence, Σ [a^t b^(1-t) - t a + (t-1) b] / (t (t-1)).

    Above 1, b must cover all of a's mass; below 1 it may settle on a's modes. Scaling
    both measures by c scales it by c. Arguments and result are those of
    `kl_divergence`, its limit at power t = 1. Labeau and Cohen 2019, Table 1.
    """
    return _by_rows(functools.partial(of_family, ALPHA, power), log_a, log_b, where)


def beta_divergence(
    log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """Beta-divergence, Σ [a^t + (t-1) b^t - t a b^(t-1)] / (t (t-1)).

    Above 1 it discounts small masses; at 2 it is half the squared distance. Scaling
    both measures by c scales it by c^t. Arguments and result are those of
    `kl_divergence`, its limit at power t = 1. Labeau and Cohen 2019, Table 1.
    """
    return _by_rows(functools.partial(of_family, BETA, power), log_a, log_b, where)


def gamma_divergence(
    log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """Gamma-divergence, log Σ a^t / (t (t-1)) + log Σ b^t / t - log Σ a b^(t-1) / (t-1).

    It ignores the scale of either measure, so `log_b` may be raw logits. At power
    t = 1 it is the kl divergence of the two normalised measures. Arguments and result
    are those of `kl_divergence`. Labeau and Cohen 2019, Table 1.
    """
    return _by_rows(functools.partial(of_family, GAMMA, power), log_a, log_b, where)


def alpha_beta_divergence(
    log_a: ArrayLike,
    log_b: ArrayLike,
    *,
    alpha: ArrayLike,
    beta: ArrayLike,
    where: ArrayLike | None = None,
) -> Array:
    """Alpha-beta divergence, -Σ [a^α b^β - (α a^(α+β) + β b^(α+β)) / (α+β)] / (α β).

    α and β are any finite scalars, and may be traced. Where α, β or α+β is 0, it is its limit.
    (1, 0) is kl, (0, 1) is reverse kl, (t, 1-t) is alpha, and (1, t-1) is beta. The other
    arguments and the result are those of `kl_divergence`. Cichocki, Cruces and Amari 2011.

    >>> a, b = jnp.array([0.5, 0.5]), jnp.array([1.0, 0.0])
    >>> print(f"{alpha_beta_divergence(jnp.log(a), jnp.log(b), alpha=0, beta=1):.4f}")
    0.6931
    """

    def formula(log_a: Array, log_b: Array) -> Array:
        powers = {"alpha": alpha, "beta": beta}
        checked = (_arguments.number(name, x, log_a.dtype) for name, x in powers.items())
        return _measures.alpha_beta(log_a, log_b, *checked)

    return _by_rows(formula, log_a, log_b, where)
