"""Losses of a student against its teacher's distribution."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from pdlm.losses import _arguments, _measures, _mesh
from pdlm.losses._family import Family, divergence_or_kl, required_power
from pdlm.losses._math import RULED_OUT, floored, logsumexp
from pdlm.losses._soft import of_family, require_soft_loss

_LARGEST_SUM = 1.1  # of probabilities, which may have been rounded to bfloat16 at some time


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

    >>> teacher = jnp.log(jnp.array([0.75, 0.25]))
    >>> print(f"{distillation_loss(jnp.zeros(2), teacher):.4f}")
    0.1308

    Args:
        logits: The student's scores, `[..., vocabulary]`.
        teacher_logits: The teacher's, in the same shape. In both, -inf rules a word out.
        divergence: "kl", "alpha", "beta", "gamma", "alpha_beta", or a `Family` with a `soft_loss`.
            "gce" is alpha times its power, which must be above 0. The default is kl.
        power: The family's power, or α of `alpha_beta_divergence`. A family that has a power
            needs it, and a power needs `divergence`.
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

    def log_probs(scores: Array) -> Array:
        scores = jnp.where(counts[..., None], scores, 0)
        tempered = jnp.where(scores <= RULED_OUT, RULED_OUT, floored(scores) / temperature)
        log_z = logsumexp(tempered)[..., None]
        return tempered - jnp.where(log_z > RULED_OUT, log_z, jnp.nan)  # if all are ruled out

    loss = _between(log_probs(teacher), log_probs(student), divergence, power, second_power)
    return jnp.where(counts, temperature**2 * loss, 0)


def top_k_distillation_loss(
    logits: ArrayLike,
    teacher_ids: ArrayLike,
    teacher_log_probs: ArrayLike,
    *,
    divergence: str | Family | None = None,
    power: ArrayLike | None = None,
    second_power: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """Returns `distillation_loss` from a teacher of which only k words a token are stored.

    Both distributions become k + 1 outcomes: those words, and all the rest as one. Renormalising
    over the k words alone would be biased. The loss is never infinite merely because the
    teacher's rest was rounded to 0, or away from it.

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
        where: Which tokens count, `[...]`.

    Returns:
        The loss of each token, `[...]`.
    """
    student, ids = (
        _arguments.scores("logits", logits),
        _arguments.word_ids("teacher_ids", teacher_ids),
    )
    teacher = _arguments.scores("teacher_log_probs", teacher_log_probs)
    shape = (*student.shape[:-1], teacher.shape[-1])
    _arguments.require_shape("teacher_log_probs", teacher, shape, "k for each row of logits")
    _arguments.require_shape("teacher_ids", ids, shape, "that of teacher_log_probs")
    dtype = jnp.result_type(student, teacher)
    counts = _arguments.mask("where", where, student.shape[:-1])
    student = jnp.where(counts[..., None], student.astype(dtype), 0)
    teacher = floored(teacher.astype(dtype), counts[..., None])

    is_repeat = jnp.tril(ids[..., :, None] == ids[..., None, :], -1).any(-1)
    is_word = (ids >= 0) & (ids < student.shape[-1]) & ~is_repeat & counts[..., None]
    outcomes = [*_mesh.spec_of(student)[:-1], ()]
    log_b = _mesh.left_to_compiler(_with_rest, outcomes, student, ids, is_word)

    def loss_with(log_rest: Array) -> Array:
        log_a = jnp.concatenate([teacher, log_rest[..., None]], -1)
        return _between(log_a, log_b, divergence, power, second_power)

    rest = -jnp.expm1(logsumexp(teacher))
    as_given = jnp.where(rest > 0, jnp.log(jnp.where(rest > 0, rest, 1)), RULED_OUT)
    precision = float(jnp.finfo(jnp.result_type(teacher_log_probs, 1.0)).eps)
    is_rounding = rest < precision**0.5
    # Such a rest is taken to be 0 if the student's is, and else to be just above 0.
    agreeing = jnp.where(
        log_b[..., -1] <= RULED_OUT, RULED_OUT, jnp.maximum(as_given, jnp.log(precision))
    )
    is_rescued = is_rounding & jnp.isinf(jax.lax.stop_gradient(loss_with(as_given)))
    loss = loss_with(jnp.where(is_rescued, agreeing, as_given))

    is_wrong = jnp.any(~is_word & (teacher > RULED_OUT), -1) | (rest < 1 - _LARGEST_SUM)
    return jnp.where(counts, jnp.where(is_wrong, jnp.nan, loss), 0)


def _between(
    log_a: Array,
    log_b: Array,
    divergence: str | Family | None,
    power: ArrayLike | None,
    second_power: ArrayLike | None,
) -> Array:
    """Returns the divergence between two distributions."""
    family = require_soft_loss(divergence_or_kl(divergence, power, second_power), power)
    power = required_power(family, power)
    if family.has_second_power:
        if second_power is None:
            raise ValueError(f"divergence {family.name!r} needs second_power=, a finite number")
        alpha = _arguments.number("power", power, log_a.dtype)
        beta = _arguments.number("second_power", second_power, log_a.dtype)
        return _measures.alpha_beta(log_a, log_b, alpha, beta)
    if family.is_kl:
        return _measures.relative_entropy(log_a, log_b)  # It saves passes over the vocabulary.
    return of_family(family, power, log_a, log_b)


def _with_rest(logits: Array, ids: Array, is_word: Array) -> Array:
    """Returns the log-probabilities of some words, and then that of all others: `[..., k + 1]`."""
    ids = jnp.where(is_word, ids, logits.shape[-1])
    chosen = jnp.take_along_axis(logits, ids, -1, mode="fill", fill_value=-jnp.inf)
    # The rest is summed, since 1 minus the words' share would lose a small one.
    others = jnp.put_along_axis(logits, ids, -jnp.inf, -1, inplace=False, mode="drop")
    rest = logsumexp(floored(others))[..., None]
    return floored(jax.nn.log_softmax(jnp.concatenate([chosen, rest], -1)))
