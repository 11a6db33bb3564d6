"""Losses for soft targets: divergences between two positive measures, and distillation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdlm import registry
from pdlm.losses import _arguments, _measures, _mesh
from pdlm.losses._families import (
    ALPHA,
    ALPHA_BETA,
    BETA,
    GAMMA,
    GCE,
    KL,
    Family,
    check_power,
    check_token_losses,
    divergence_or_kl,
    require_power,
)
from pdlm.losses._math import RULED_OUT, logsumexp, rule_out

_LARGEST_SUM = 1.1  # of probabilities, which may have been rounded to bfloat16 at some time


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


def _family_divergence(family: Family, power: ArrayLike, log_a: Array, log_b: Array) -> Array:
    """Returns a family's divergence between measures as `_measures` takes them."""
    assert family.soft_loss is not None
    loss = family.soft_loss(log_a, log_b, check_power(family, power, log_a.dtype))
    return check_token_losses(family, loss, log_a.shape[:-1])


def _by_rows(
    formula: Callable[[Array, Array], Array],
    log_a: ArrayLike,
    log_b: ArrayLike,
    where: ArrayLike | None,
) -> Array:
    """Returns a formula of the two measures, and 0 for masked rows."""
    log_a = _arguments.scores("log_a", log_a)
    log_b = _arguments.scores("log_b", log_b)
    sizes = zip(log_a.shape[::-1], log_b.shape[::-1], strict=False)
    if any(of_a != of_b and 1 not in (of_a, of_b) for of_a, of_b in sizes):
        raise ValueError(f"log_a of {log_a.shape} does not broadcast with log_b of {log_b.shape}")
    dtype = jnp.result_type(log_a, log_b)
    log_a = rule_out(log_a.astype(dtype))
    log_b = rule_out(log_b.astype(dtype))
    log_a, log_b = jnp.broadcast_arrays(log_a, log_b)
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
    return _by_rows(functools.partial(_family_divergence, KL, 1.0), log_a, log_b, where)


def alpha_divergence(
    log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """Alpha-divergence, Σ [a^t b^(1-t) - t a + (t-1) b] / (t (t-1)).

    Above 1, b must cover all of a's mass; below 1 it may settle on a's modes. Scaling
    both measures by c scales it by c. Arguments and result are those of
    `kl_divergence`, its limit at power t = 1. Labeau and Cohen 2019, Table 1.
    """
    return _by_rows(functools.partial(_family_divergence, ALPHA, power), log_a, log_b, where)


def beta_divergence(
    log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """Beta-divergence, Σ [a^t + (t-1) b^t - t a b^(t-1)] / (t (t-1)).

    Above 1 it discounts small masses; at 2 it is half the squared distance. Scaling
    both measures by c scales it by c^t. Arguments and result are those of
    `kl_divergence`, its limit at power t = 1. Labeau and Cohen 2019, Table 1.
    """
    return _by_rows(functools.partial(_family_divergence, BETA, power), log_a, log_b, where)


def gamma_divergence(
    log_a: ArrayLike, log_b: ArrayLike, *, power: ArrayLike, where: ArrayLike | None = None
) -> Array:
    """Gamma-divergence, log Σ a^t / (t (t-1)) + log Σ b^t / t - log Σ a b^(t-1) / (t-1).

    It ignores the scale of either measure, so `log_b` may be raw logits. At power
    t = 1 it is the kl divergence of the two normalised measures. Arguments and result
    are those of `kl_divergence`. Labeau and Cohen 2019, Table 1.
    """
    return _by_rows(functools.partial(_family_divergence, GAMMA, power), log_a, log_b, where)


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
        first = _arguments.number("alpha", alpha, log_a.dtype)
        second = _arguments.number("beta", beta, log_a.dtype)
        return _measures.alpha_beta(log_a, log_b, first, second)

    return _by_rows(formula, log_a, log_b, where)


def distillation_loss(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
    second_power: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """Returns T² D(softmax(teacher_logits / T) ‖ softmax(logits / T)), at the temperature T.

    In every family the best student is the teacher, so a distilled model needs no calibration.
    Gradients reach the teacher too: use `jax.lax.stop_gradient` if it shares parameters.

    Three families mix the teacher's a and the student's p, by a share 0 < λ < 1. So they are finite
    wherever either is 0.

    - "jsd" is λ KL(a ‖ m) + (1-λ) KL(p ‖ m), with m = λa + (1-λ)p. λ is TRL's β.
    - "skew_kl" is KL(a ‖ λa + (1-λ)p).
    - "skew_reverse_kl" is KL(p ‖ (1-λ)a + λp).

    >>> teacher = jnp.log(jnp.array([0.75, 0.25]))
    >>> print(f"{distillation_loss(jnp.zeros(2), teacher):.4f}")
    0.1308

    Args:
        logits: The student's scores, `[..., vocabulary]`.
        teacher_logits: The teacher's, in the same shape. In both, -inf rules a word out.
        divergence: "kl", "alpha", "beta", "gamma", "alpha_beta", "reverse_kl", "jsd",
            "skew_kl", "skew_reverse_kl", or a `Family` with a `soft_loss`. "gce" is alpha times
            its power, which must be above 0. The default is kl.
        power: The family's power, α of `alpha_beta_divergence`, or the share λ. A family that has
            a power needs it, and a power needs `divergence`. A traced one is not checked.
        second_power: β, which "alpha_beta" needs. The others ignore it.
        temperature: T > 0. Like the powers, it is a scalar that may be traced.
        where: Which tokens count, `[...]`. The others have loss 0 and gradient 0, whatever
            their scores hold.

    Returns:
        The loss of each token, `[...]`.
    """
    student = _arguments.scores("logits", logits)
    teacher = _arguments.scores("teacher_logits", teacher_logits)
    _arguments.require_shape("teacher_logits", teacher, student.shape, "that of logits")
    dtype = jnp.result_type(student, teacher)
    temperature = _arguments.number("temperature", temperature, dtype, above=0)
    counts = _arguments.mask("where", where, student.shape[:-1])
    log_a = _log_softmax(jnp.where(counts[..., None], teacher, 0), temperature)
    log_b = _log_softmax(jnp.where(counts[..., None], student, 0), temperature)
    loss = _divergence(log_a, log_b, divergence, power, second_power)
    return jnp.where(counts, temperature**2 * loss, 0)


def _log_softmax(scores: Array, temperature: Array) -> Array:
    """Returns log-probabilities at a temperature, with `RULED_OUT` for a probability of 0."""
    tempered = jnp.where(scores <= RULED_OUT, RULED_OUT, rule_out(scores) / temperature)
    log_z = logsumexp(tempered)[..., None]
    return tempered - jnp.where(log_z > RULED_OUT, log_z, jnp.nan)  # if all are ruled out


def top_k_distillation_loss(
    logits: ArrayLike,
    teacher_ids: ArrayLike,
    teacher_log_probs: ArrayLike,
    *,
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
    second_power: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    where: ArrayLike | None = None,
) -> Array:
    """Returns `distillation_loss` from a teacher of which only k words a token are stored.

    Both distributions become k + 1 outcomes: those words, and all the rest as one. Renormalising
    over the k words alone would be biased. The loss is never infinite merely because the
    teacher's rest was rounded to 0, or away from it.

    The temperature applies to those k + 1 outcomes, on both sides, since the teacher's other words
    are not known one by one. So the teacher is a best student at any temperature.

    >>> loss = top_k_distillation_loss(jnp.zeros(4), jnp.array([2]), jnp.log(jnp.array([0.5])))
    >>> print(f"{loss:.4f}")
    0.1438

    Args:
        logits: The student's scores, `[..., vocabulary]`.
        teacher_ids: The teacher's words, `[..., k]`. One that is outside the vocabulary, or repeats
            an earlier one, gives NaN. With a log-probability of -inf, it is ignored as padding.
        teacher_log_probs: Their log-probabilities among all words, `[..., k]`. Probabilities that
            sum to more than 1.1 give NaN.
        divergence: As in `distillation_loss`.
        power: As in `distillation_loss`.
        second_power: As in `distillation_loss`.
        temperature: As in `distillation_loss`.
        where: Which tokens count, `[...]`.

    Returns:
        The loss of each token, `[...]`.
    """
    student = _arguments.scores("logits", logits)
    ids = _arguments.word_ids("teacher_ids", teacher_ids)
    teacher = _arguments.scores("teacher_log_probs", teacher_log_probs)
    shape = (*student.shape[:-1], teacher.shape[-1])
    _arguments.require_shape("teacher_log_probs", teacher, shape, "k for each row of logits")
    _arguments.require_shape("teacher_ids", ids, shape, "that of teacher_log_probs")
    dtype = jnp.result_type(student, teacher)
    temperature = _arguments.number("temperature", temperature, dtype, above=0)
    counts = _arguments.mask("where", where, student.shape[:-1])
    student = jnp.where(counts[..., None], student.astype(dtype), 0)
    teacher = rule_out(teacher.astype(dtype), counts[..., None])

    is_repeat = jnp.tril(ids[..., :, None] == ids[..., None, :], -1).any(-1)
    is_word = (ids >= 0) & (ids < student.shape[-1]) & ~is_repeat & counts[..., None]
    outcomes = [*_mesh.spec_of(student)[:-1], ()]
    log_b = _log_softmax(_mesh.auto_shard(_with_rest, outcomes, student, ids, is_word), temperature)

    def loss_with(log_rest: Array) -> Array:
        log_a = _log_softmax(jnp.concatenate([teacher, log_rest[..., None]], -1), temperature)
        return _divergence(log_a, log_b, divergence, power, second_power)

    rest = -jnp.expm1(logsumexp(teacher))
    as_given = jnp.where(rest > 0, jnp.log(jnp.where(rest > 0, rest, 1)), RULED_OUT)
    precision = float(jnp.finfo(jnp.result_type(teacher_log_probs, 1.0)).eps)
    is_rounding = rest < precision**0.5
    # Such a rest is taken to be 0 if the student's is, and else to be just above 0.
    has_no_rest = log_b[..., -1] <= RULED_OUT
    agreeing = jnp.where(has_no_rest, RULED_OUT, jnp.maximum(as_given, jnp.log(precision)))
    is_infinite = jnp.isinf(jax.lax.stop_gradient(loss_with(as_given)))
    is_rescued = is_rounding & (has_no_rest | is_infinite)
    loss = temperature**2 * loss_with(jnp.where(is_rescued, agreeing, as_given))

    is_wrong = jnp.any(~is_word & (teacher > RULED_OUT), -1) | (rest < 1 - _LARGEST_SUM)
    return jnp.where(counts, jnp.where(is_wrong, jnp.nan, loss), 0)


def _divergence(
    log_a: Array,
    log_b: Array,
    divergence: str | Family | None,
    power: ArrayLike | None,
    second_power: ArrayLike | None,
) -> Array:
    """Returns the divergence between two distributions."""
    family = require_soft_loss(divergence_or_kl(divergence, power, second_power), power)
    power = require_power(family, power)
    if family.has_second_power:
        if second_power is None:
            raise ValueError(f"divergence {family.name!r} needs second_power=, a finite number")
        alpha = _arguments.number("power", power, log_a.dtype)
        beta = _arguments.number("second_power", second_power, log_a.dtype)
        return _measures.alpha_beta(log_a, log_b, alpha, beta)
    if family.is_kl:
        return _measures.relative_entropy(log_a, log_b)  # It saves passes over the vocabulary.
    return _family_divergence(family, power, log_a, log_b)


def _with_rest(logits: Array, ids: Array, is_word: Array) -> Array:
    """Returns the log-probabilities of some words, and then that of all others: `[..., k + 1]`."""
    ids = jnp.where(is_word, ids, logits.shape[-1])
    chosen = jnp.take_along_axis(logits, ids, -1, mode="fill", fill_value=-jnp.inf)
    # The rest is summed, since 1 minus the words' share would lose a small one.
    others = jnp.put_along_axis(logits, ids, -jnp.inf, -1, inplace=False, mode="drop")
    rest = logsumexp(rule_out(others))[..., None]
    return rule_out(jax.nn.log_softmax(jnp.concatenate([chosen, rest], -1)))
